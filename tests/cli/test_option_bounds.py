"""A value that cannot work is refused at once. None of these commands' files exists."""

import pytest

from cplcore.cli.options import VERBS
from cplcore.runtime.errors import flag

GIVEN = {
    "train": {"objective": "sft", "model": "./m", "data": "d"},
    **{verb: {"model": "./m", "data": "d"} for verb in ("sample", "eval", "translate")},
    "corpus": {},
    "run": {},
}
# Any finite value of these means something.
UNBOUNDED = {"max_grad_norm", "min_score", "min_margin", "max_margin", "seed"}
NUMBERS = [
    (verb, name, "9" * 20 if "int" in kind else "1e308")
    for verb in GIVEN
    for name, field in VERBS[verb].options.model_fields.items()
    if ("int" in (kind := str(field.annotation)) or "float" in kind) and "Literal" not in kind and name not in UNBOUNDED
]


@pytest.mark.parametrize("verb", GIVEN)
def test_every_number_has_an_upper_bound(cpl, verb):
    for name, value in [(name, value) for own, name, value in NUMBERS if own == verb]:
        words = [verb, *["file"] * (not GIVEN[verb])]
        assert f"{flag(name)}: Input should be less than" in cpl.fails(*words, **GIVEN[verb], **{name: value}, out="o")


@pytest.mark.parametrize(
    ("verb", "change", "message"),
    [
        ("sample", {"temperature": 1e-50}, "--temperature: Input should be greater"),
        ("sample", {"min_margin": 0.5, "preset": "paper"}, "--min-margin 0.5 is above --max-margin 0.1"),
        ("sample", {"min_words": 6, "max_words": 2}, "--min-words 6 is above --max-words 2"),
        ("train", {"valid_ref": "r"}, "go with --valid-data"),
        ("train", {"valid_docs": "r", "valid_data": "v", "objective": "cpl"}, "--objective sft"),
        *(
            (verb, {"src_lang": "en", "tgt_lang": "English"}, "same language")
            for verb in ("train", "sample", "eval", "translate")
        ),
    ],
)
def test_values_that_cannot_work(cpl, verb, change, message):
    assert message in cpl.fails(verb, **GIVEN[verb] | change, out="o")
