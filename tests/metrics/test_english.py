"""BlonDe, named entities and discourse markers: counts worked out by hand, and the scores of BlonDe's authors' code."""

import math
import shutil

import pytest

from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.metrics import METRICS
from cplcore.runtime.errors import UserError
from tests.support.commands import shared
from tests.support.metrics import make_metric, score

spacy = pytest.importorskip("spacy")


def scored(name, pipeline, references, outputs, docs=None):
    sentences = place_in_documents(
        Segment(doc, "", ref) for doc, ref in zip(docs or "d" * 99, references, strict=False)
    )
    return score(make_metric(name, pipeline, tgt_lang="en"), sentences, outputs)


def test_blonde_is_the_f1_of_geometric_means_over_categories_and_ngrams(pipeline):
    texts = ["But Qiao ran to Paris and he slept"], ["However Qiao ran to Paris and she runs so he slept"]
    # Matches, and counts in the reference and the output: tense, pronoun, entity, marker, and 1- to 4-grams.
    counts = [(2, 2, 3), (1, 1, 2), (1, 1, 1), (1, 1, 2), (7, 8, 11), (5, 7, 10), (3, 6, 9), (2, 5, 8)]
    recall, precision = (math.prod(row[0] / row[side] for row in counts) ** (1 / 8) for side in (1, 2))
    assert scored("blonde", pipeline, *texts) == pytest.approx(200 * recall * precision / (recall + precision))
    parts = [scored(f"blonde-{kind}", pipeline, *texts) for kind in ("tense", "pronoun", "entity", "dm")]
    assert parts == pytest.approx([80, 200 / 3, 100, 200 / 3])


def test_blonde_leaves_out_a_category_that_does_not_occur(pipeline):
    texts = ["They say it is in Paris"]
    assert scored("blonde", pipeline, texts, texts) == pytest.approx(100)
    assert math.isnan(scored("blonde-pronoun", pipeline, texts, texts))
    assert scored("blonde", pipeline, texts, [""]) < 0.01


# From BLONDE().corpus_score of github.com/EleanorJiang/BlonDe at af18713, with en_core_web_sm 3.8.0.
AUTHORS_SCORES = {
    "sys.txt": [22.2847247, 54.5454545, 65.9574468, 48.6486486, 53.0612245],
    "sys2.txt": [40.7159321, 71.886121, 87.9310345, 81.0810811, 61.2244898],
}


@pytest.mark.parametrize("system", AUTHORS_SCORES)
def test_blonde_equals_its_authors_code_on_their_example(system):
    pytest.importorskip("en_core_web_sm")
    if spacy.util.get_package_version("en_core_web_sm") != "3.8.0":
        pytest.skip("the scores are for en_core_web_sm 3.8.0")
    texts = [shared(f"blonde/{name}").read_text().splitlines() for name in ("ref.txt", system)]
    names = [name for name in METRICS if name.startswith("blonde")]
    assert [scored(name, "en_core_web_sm", *texts) for name in names] == pytest.approx(AUTHORS_SCORES[system], abs=1e-6)


def test_a_marker_counts_once_and_only_in_its_category_and_sentence(pipeline):
    references = ["But it rained, but we left, as long as it lasted.", "So we stayed.", "Nothing."]
    outputs = ["However it rained and we left, if it lasted.", "Then we stayed, also.", "So nothing, but butter."]
    assert scored("markers", pipeline, references, outputs) == 50
    kinds = [name for name in METRICS if name.startswith("markers-")]
    found = [scored(name, pipeline, references, outputs) for name in kinds]
    assert found == pytest.approx([50, 0, 100, math.nan, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("outputs", "consistency", "accuracy"),
    [
        (["Qiao ran.", "Qiao's dog slept."], 100, 100),
        (["Joe ran.", "Joe slept."], 100, 0),
        (["Qiao ran.", "Joe slept."], 0, 50),
        (["Jo ran.", "Joe slept."], 0, 0),
        (["Qiaos ran.", "Qiaos slept."], 0, 0),
        (["", ""], 0, 0),
    ],
)
def test_a_name_is_consistent_if_both_outputs_spell_it_alike(pipeline, outputs, consistency, accuracy):
    references = ["Qiao ran on Monday.", "Qiao slept on Monday."]
    assert scored("entity-consistency", pipeline, references, outputs) == consistency
    assert scored("entity-accuracy", pipeline, references, outputs) == accuracy
    assert math.isnan(scored("entity-consistency", pipeline, references, outputs, docs="ab"))


def test_another_name_of_the_reference_does_not_stand_in_for_a_missing_one(pipeline):
    assert scored("entity-consistency", pipeline, ["Qiao met Wang."] * 2, ["She met Wang."] * 2) == 50


def test_other_languages_and_a_missing_pipeline_are_refused(pipeline):
    with pytest.raises(UserError, match="into English alone"):
        make_metric("blonde", pipeline, tgt_lang="de")
    with pytest.raises(UserError, match="python -m spacy download en_absent"):
        make_metric("markers", "en_absent", tgt_lang="English")


def test_the_signature_covers_the_pipelines_files(pipeline, tmp_path):
    copy, changed = (shutil.copytree(pipeline, tmp_path / name) for name in ("copy", "changed"))
    patterns = changed / "entity_ruler/patterns.jsonl"
    patterns.write_text(patterns.read_text().replace("Qiao", "Chiao"))
    signatures = [make_metric("blonde", folder, tgt_lang="en").signature for folder in (pipeline, copy, changed)]
    assert signatures[0] == signatures[1] != signatures[2]
