"""A blank reference is no reference."""

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from cplcore.evaluation.hypotheses import read_aligned, read_test_set
from cplcore.evaluation.scorecard import Scorecard
from cplcore.evaluation.significance import difference
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import CorpusFiles, ScoreSettings
from tests.support.evaluation import scores_in, write_text

OUTPUT = ["the old gate by the river was opened again on Monday morning", "the keeper said that"]
FULL = [OUTPUT[0], "the keeper said that it had been shut for the whole winter"]
GAPPED = ["on Monday morning the old river gate opened again", ""]


def options_for(folder, output, *references):
    paths = [write_text(folder / f"ref{number}", lines) for number, lines in enumerate(references)]
    return {"hyp": [write_text(folder / "hyp", output)], "ref": paths, "tgt_lang": "en", "out": folder / "out"}


def estimates(folder, *texts):
    options = options_for(folder, *texts)
    corpus = read_test_set([CorpusFiles(ref=options["ref"][0])], {}, options["ref"][1:], options["hyp"])
    card = Scorecard(corpus, ["bleu", "chrf"], ScoreSettings(tgt_lang="en", resamples=100), Ranks())
    card.add("hyp", read_aligned(options["hyp"][0], corpus))
    card.score_all(Journal(folder / "journal", Ranks()))
    return card.evaluation.outputs["hyp"].scores


@pytest.mark.parametrize("references", [(FULL, GAPPED), (GAPPED, FULL)])
def test_a_blank_reference_does_not_cancel_the_brevity_penalty(cpl, tmp_path, references):
    cpl("eval", **options_for(tmp_path, OUTPUT, *references))
    assert scores_in(tmp_path / "out")["systems"]["hyp"]["bleu"]["score"] == pytest.approx(60.65, abs=0.005)


TEXT = st.lists(st.sampled_from(["a", "bc", "def"]), min_size=1, max_size=8).map(" ".join)
REFERENCES = st.tuples(*[TEXT | st.sampled_from(["", " \t"])] * 3)


@given(st.lists(st.tuples(TEXT, REFERENCES), min_size=1, max_size=5).filter(lambda r: "".join(r[0][1]).strip()))
def test_scores_and_signatures_are_sacrebleus_for_none(tmp_path_factory, rows):
    outputs, references = zip(*rows, strict=True)
    ours = estimates(tmp_path_factory.mktemp("blank"), outputs, *zip(*references, strict=True))
    kept = [(output, *(t if t.strip() else None for t in own)) for output, own in rows if "".join(own).strip()]
    outputs, *streams = zip(*kept, strict=True)
    for name, oracle in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        assert ours[name].score == pytest.approx(oracle.corpus_score(outputs, streams).score)
        assert ours[name].signature == str(oracle.get_signature())


def test_a_segment_with_blanks_alone_is_in_no_resample(tmp_path):
    with_blank = estimates(tmp_path, [*OUTPUT, "unchecked"], [*FULL, ""], [*GAPPED, " "])
    assert with_blank == estimates(tmp_path, OUTPUT, FULL, GAPPED)


def test_other_metrics_get_the_first_reference_that_is_there(cpl, tmp_path):
    (tmp_path / "own.py").write_text("def length(s, o, references): return [len(r) / 100 for r in references]")
    options = options_for(tmp_path, ["x"] * 3, ["one", "", ""], ["second", "three", ""])
    assert "1 of 3 segments have no reference" in cpl("eval", **options, metrics=f"{tmp_path}/own.py:length").err
    (found,) = scores_in(tmp_path / "out")["systems"]["hyp"].values()
    assert found["score"] == pytest.approx(4)
    assert "every reference is blank" in cpl.fails("eval", **options_for(tmp_path, ["x"], [" "]))


def test_scores_against_other_further_references_are_neither_paired_nor_reused(tmp_path):
    one, other = (estimates(tmp_path, OUTPUT, FULL, second)["bleu"] for second in (FULL, OUTPUT))
    assert one.signature == other.signature and difference(one, other) is None
    assert one.score < other.score == pytest.approx(100)
