"""`cpl init`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from cplcore import Model, UserError, translate
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.network import EncoderDecoder
from cplcore.seq2seq.scratch import new_config
from cplcore.settings import ScratchSettings
from tests.support.commands import read_jsonl, write_jsonl
from tests.support.tiny_models import DEMO
from tests.support.translators import LANGUAGES, SMALL

JOB = SMALL | LANGUAGES | {"data": DEMO["sft"]}


@pytest.mark.parametrize(
    ("architecture", "pieces", "millions"),
    [
        ("transformer-base", 20_000, 64.6),  # the study has "around 65M"
        ("mega", 20_000, 66.8),  # and "around 67M"
        ("transformer-big", 32_000, 241.9),
        ("lightconv-big", 32_000, 240.8),
    ],
)
def test_the_parameter_counts_of_the_manual(tmp_path, architecture, pieces, millions):
    (tmp_path / "config.json").write_text(json.dumps(new_config(ScratchSettings(architecture=architecture), pieces)))
    network = EncoderDecoder.empty(EncoderDecoderConfig.read(tmp_path))
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == millions


def test_any_text_has_the_pieces_of_sentencepiece_and_comes_back_whole(translator):
    folder = translator("mega")
    ours, theirs = Model(folder).tokenizer, SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    words = st.sampled_from(DEMO["sft"].read_text().split()[:200]) | st.text("é你，🙂ﬁ<>/s\t", min_size=1, max_size=4)

    @given(st.lists(words, max_size=9).map(" ".join))
    def check(text):
        (tokens,) = ours.encode_texts([text])
        assert tokens.tolist() == theirs.encode(text) and ours.decode(tokens.tolist()) == text

    check()


@pytest.mark.parametrize("architecture", ["transformer-base", "mega", "lightconv-base"])
def test_the_seed_decides_every_weight_and_not_the_vocabulary(cpl, tmp_path, architecture):
    def init_files(name, seed):
        cpl("init", **JOB, architecture=architecture, seed=seed, out=tmp_path / name)
        return [(tmp_path / name / file).read_bytes() for file in ("tokenizer.json", "model.safetensors")]

    first, other = init_files("a", 1), init_files("b", 2)
    assert init_files("b", 1) == first and first[0] == other[0] and first[1] != other[1]
    assert all(weight.abs().max() < 6 for weight in Model(tmp_path / "a").training_network().parameters())


def test_one_direction_is_recorded_and_several_get_tags(cpl, translator, tmp_path):
    assert Model(translator("mega")).prompting.languages == LANGUAGES and not Model(translator("mega")).tokenizer.tags
    cpl("init", **JOB, both_directions=True, out=tmp_path / "both")
    assert Model(tmp_path / "both").tokenizer.tags == ("__en__", "__fr__")
    with pytest.raises(UserError, match=r"no tag for German .* __en__"):
        translate(Model(tmp_path / "both", src_lang="en", tgt_lang="de"), ["Hello"])


def test_bad_input_is_refused_and_nothing_is_lost(cpl, tmp_path):
    out = tmp_path / "out"
    assert "--width" in cpl.fails("init", **JOB | {"width": 100}, out=out)
    assert "--vocab-size 300 is too few" in cpl.fails("init", **JOB | {"vocab_size": 300}, out=out)
    sources = write_jsonl(tmp_path / "a.jsonl", [{"src": row["src"]} for row in read_jsonl(DEMO["sft"])])
    assert "reference" in cpl.fails("init", **JOB | {"data": sources}, out=out)
    assert list(tmp_path.iterdir()) == [sources]
    cpl("init", **JOB, out=out)
    (out / "notes.txt").write_text("mine")
    assert "already holds notes.txt" in cpl.fails("init", **JOB, out=out)


def test_two_varieties_that_would_share_a_tag_are_refused(cpl, tmp_path):
    rows = [
        row | {"src_lang": "en", "tgt_lang": code} for code in ("pt-BR", "pt-PT") for row in read_jsonl(DEMO["test"])
    ]
    message = cpl.fails("init", **SMALL, data=write_jsonl(tmp_path / "a.jsonl", rows), out=tmp_path / "out")
    assert "en-pt_BR and en-pt_PT would get the same language tags" in message
