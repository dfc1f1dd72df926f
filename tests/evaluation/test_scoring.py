"""`cpl eval --hyp`, against sacrebleu and published scores. The texts are model-written."""

import csv
from statistics import fmean

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from cplcore import score
from cplcore.evaluation.hypotheses import aligned_outputs, read_test_set
from cplcore.evaluation.scoring import Scorecard
from cplcore.evaluation.significance import difference
from cplcore.metrics.base import RatioMetric
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks
from cplcore.settings import CorpusFiles, ScoreSettings
from tests.support.commands import finish, shared, start, write_jsonl
from tests.support.evaluation import CHAT, CHAT_OUTPUTS, CHAT_TURNS, Page, demo_rows, scores_in, write_text


@pytest.mark.parametrize(
    ("references", "count"), [("A", 1), *(pytest.param(r, 5, marks=pytest.mark.slow) for r in ("B", "AB"))]
)
def test_the_published_wmt22_scores(cpl, tmp_path, references, count):
    folder = shared("wmt22")
    with (folder / "automatic-scores.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["pair"] == "en-de"]
    published = {(row["system"], row["metric"]): float(row["score"]) for row in rows}
    paths = [folder / f"generaltest2022.en-de.ref.{name}.de" for name in references]
    hyp = sorted(folder.glob("*.hyp.*"))[:count]
    cpl("eval", hyp=hyp, ref=paths, docs=folder / "en-de.docs", tgt_lang="de", resamples=100, out=tmp_path)
    systems = scores_in(tmp_path)["systems"]
    assert len(systems) == count
    for name, scores in systems.items():
        for metric in ("bleu", "chrf"):
            expected = published[name.split(".")[-2], f"{metric}-{references.replace('AB', 'all')}"]
            assert scores[metric]["score"] == pytest.approx(expected, abs=1e-6)


def test_the_published_chrf_of_the_wmt24_chats(cpl, tmp_path):
    folder = shared("wmt24-chat")
    hyp, data = folder / "valid.en-de.baseline.txt", folder / "valid.en-de.csv"
    cpl("eval", hyp=hyp, data=data, metrics="chrf", resamples=100, out=tmp_path)
    scores = scores_in(tmp_path)
    chrf = {name: systems[hyp.name]["chrf"]["score"] for name, systems in scores["directions"].items()}
    assert chrf == pytest.approx({"en-de": 66.24, "de-en": 65.92}, abs=0.005)


@pytest.mark.parametrize(
    ("language", "tokenizer", "used"), [("fr", None, "13a"), ("zh", None, "zh"), ("fr", "char", "char")]
)
def test_scores_and_signatures_are_sacrebleus(cpl, files, tmp_path, language, tokenizer, used):
    texts, paths = files
    options = {"tgt_lang": language, "bleu_tokenizer": tokenizer, "metrics": "bleu,chrf,chrf++"}
    cpl("eval", hyp=paths["hyp"], ref=[paths["other"], paths["src"]], **options, resamples=100, out=tmp_path)
    oracles = {"bleu": sacrebleu.BLEU(tokenize=used), "chrf": sacrebleu.CHRF(), "chrf++": sacrebleu.CHRF(word_order=2)}
    for name, oracle in oracles.items():
        ours = scores_in(tmp_path)["systems"]["hyp.txt"][name]
        assert ours["score"] == pytest.approx(oracle.corpus_score(texts["hyp"], [texts["other"], texts["src"]]).score)
        assert ours["signature"] == str(oracle.get_signature())


def test_a_file_against_itself_and_against_a_worse_one(cpl, tmp_path):
    references = [f"Voici la phrase numéro {number} de ce texte." for number in range(60)]
    rng = np.random.default_rng(0)
    good, bad = ([" ".join(w for w in r.split() if rng.random() > p) for r in references] for p in (0.1, 0.5))
    (tmp_path / "a").mkdir()
    first, second = write_text(tmp_path / "out.txt", good), write_text(tmp_path / "a/out.txt", bad)
    options = {"ref": write_text(tmp_path / "ref", references), "tgt_lang": "fr", "out": tmp_path / "eval"}
    printed = cpl("eval", hyp=[first, first, second], **options).out
    systems = scores_in(tmp_path / "eval")["systems"]
    assert list(systems) == [str(first), f"{first} #2", str(second)]
    for metric in ("bleu", "chrf"):
        assert systems[f"{first} #2"][metric]["against"] == {str(first): {"difference": 0, "margin": 0, "p_value": 1}}
        assert systems[str(second)][metric]["against"][str(first)]["p_value"] < 0.01
    assert [line.count("* ") for line in printed.splitlines()[3:6]] == [0, 0, 2]
    assert "60 segments" in printed


def test_a_segment_without_a_reference_is_not_scored(cpl, files, tmp_path):
    texts, paths = files
    rows = demo_rows()
    del rows[1]["ref"], texts["ref"][1], texts["hyp"][1]
    data = write_jsonl(tmp_path / "c.jsonl", rows)
    printed = cpl("eval", hyp=paths["hyp"], data=data, resamples=100, metrics="chrf", out=tmp_path)
    assert "1 of 12 segments have no reference" in printed.err
    expected = sacrebleu.corpus_chrf(texts["hyp"], [texts["ref"]]).score
    assert scores_in(tmp_path)["systems"]["hyp.txt"]["chrf"]["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tgt_lang": None}, "--tgt-lang"),
        ({"bleu_tokenizer": "13b"}, "did you mean '13a'"),
        ({"metrics": "blue"}, "unknown metric"),
        ({"ref": None}, "--hyp needs --ref"),
        ({"hyp": None}, "--model or --hyp"),
        ({"model": "any"}, "leave out --model"),
        ({"rerank": "orakle"}, "did you mean 'oracle'"),
        ({"hyp": "missing.txt"}, "missing.txt"),
    ],
)
def test_bad_options_are_refused(cpl, files, tmp_path, changes, cause):
    options = {"hyp": files[1]["hyp"], "ref": files[1]["ref"], "tgt_lang": "fr", "out": tmp_path / "out"}
    assert cause in cpl.fails("eval", **options | changes)


def test_a_metric_that_reads_the_outputs_alone_needs_no_other_file(cpl, tmp_path):
    script = ["def short(sources, outputs, references): return [len(text) < 4 for text in outputs]"]
    metric = write_text(tmp_path / "metric.py", [*script, "short.needs_reference = False"])
    old = write_text(tmp_path / "old", ["un", "deux", "", "trois"])
    new = write_text(tmp_path / "new", ["1", "", "", "3"])
    printed = cpl("eval", hyp=[old, new], metrics=f"{metric}:short", out=tmp_path / "out")
    found = [
        result["score"] for scores in scores_in(tmp_path / "out")["systems"].values() for result in scores.values()
    ]
    assert found == pytest.approx([100 / 3, 100]) and "3 segments" in printed.out


def test_a_metric_gets_whole_documents_and_may_be_undefined(cpl, tmp_path, monkeypatch):
    class Errors(RatioMetric):
        higher_is_better, tallies, signature, released = False, ("seen",), "errors", 0

        def statistics(self, sentences, outputs):
            assert sentences[0].index == 0 and sentences[-1].index == 99
            return np.array([(text.count("x"), text != "skip", 1) for text in outputs], float)

        def release(self):
            Errors.released += 1

    monkeypatch.setattr("cplcore.evaluation.scoring.load_metric", lambda *_: Errors())
    data = write_jsonl(tmp_path / "c.jsonl", [{"doc": str(n // 100), "src": "s", "ref": "r"} for n in range(700)])
    hyp = [write_text(tmp_path / text, [text] * 700) for text in ("xx", "x", "skip")]
    printed = cpl("eval", hyp=hyp, data=data, metrics="errors", out=tmp_path / "out").out
    scores = scores_in(tmp_path / "out")
    assert [system["errors"]["score"] for system in scores["systems"].values()] == [200, 100, None]
    assert scores["bins"]["x"]["segments"]["clearly better"] == scores["counts"]["x"]["errors: seen"] == 700
    assert "lower is better" in printed and "n/a" in printed and Errors.released == 1


def test_bleu_and_chrf_need_no_pytorch_and_their_tables_print_in_an_ascii_locale(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    options = {"hyp": files[1]["hyp"], "ref": files[1]["ref"], "tgt_lang": "fr", "resamples": 100, "out": tmp_path}
    printed = finish(start("eval", prelude="import sys; sys.modules['torch'] = None", **options))
    assert "Scores" in printed and "\\xb1" in printed


# ---- A blank reference is no reference ----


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
    card.add("hyp", aligned_outputs("hyp", options["hyp"][0], corpus))
    card.score_all(Journal(folder / "journal", Ranks()))
    return card.evaluation.outputs["hyp"].scores


@pytest.mark.parametrize("references", [(FULL, GAPPED), (GAPPED, FULL)])
def test_a_blank_reference_does_not_cancel_the_brevity_penalty(cpl, tmp_path, references):
    cpl("eval", **options_for(tmp_path, OUTPUT, *references))
    assert scores_in(tmp_path / "out")["systems"]["hyp"]["bleu"]["score"] == pytest.approx(60.65, abs=0.005)


TEXT = st.lists(st.sampled_from(["a", "bc", "def"]), min_size=1, max_size=8).map(" ".join)
REFERENCES = st.tuples(*[TEXT | st.sampled_from(["", " \t"])] * 3)


@given(st.lists(st.tuples(TEXT, REFERENCES), min_size=1, max_size=5).filter(lambda r: "".join(r[0][1]).strip()))
def test_blank_references_are_scored_as_sacrebleu_scores_none(tmp_path_factory, rows):
    outputs, references = zip(*rows, strict=True)
    ours = estimates(tmp_path_factory.mktemp("blank"), outputs, *zip(*references, strict=True))
    kept = [(output, *(t if t.strip() else None for t in refs)) for output, refs in rows if "".join(refs).strip()]
    outputs, *streams = zip(*kept, strict=True)
    for name, oracle in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        assert ours[name].score == pytest.approx(oracle.corpus_score(outputs, streams).score)
        assert ours[name].signature == str(oracle.get_signature())


def test_a_segment_with_blanks_alone_is_in_no_resample(tmp_path):
    with_blank = estimates(tmp_path, [*OUTPUT, "unchecked"], [*FULL, ""], [*GAPPED, " "])
    assert with_blank == estimates(tmp_path, OUTPUT, FULL, GAPPED)


def test_other_metrics_get_the_first_reference_that_is_there(cpl, tmp_path):
    (tmp_path / "metric.py").write_text("def length(s, o, references): return [len(r) / 100 for r in references]")
    options = options_for(tmp_path, ["x"] * 3, ["one", "", ""], ["second", "three", ""])
    assert "1 of 3 segments have no reference" in cpl("eval", **options, metrics=f"{tmp_path}/metric.py:length").err
    (found,) = scores_in(tmp_path / "out")["systems"]["hyp"].values()
    assert found["score"] == pytest.approx(4)
    assert "every reference is blank" in cpl.fails("eval", **options_for(tmp_path, ["x"], [" "]))


def test_scores_against_other_further_references_are_neither_paired_nor_reused(tmp_path):
    one, other = (estimates(tmp_path, OUTPUT, FULL, second)["bleu"] for second in (FULL, OUTPUT))
    assert one.signature == other.signature and difference(one, other) is None
    assert one.score < other.score == pytest.approx(100)


# ---- A mix of directions ----


def turns_in(direction, items):
    return [items[n] for n in CHAT_TURNS[direction]]


def test_each_direction_is_scored_as_if_alone_and_by_sacrebleu(cpl, tmp_path):
    hyp = [write_text(tmp_path / name, texts) for name, texts in CHAT_OUTPUTS.items()]
    printed = cpl("eval", hyp=hyp, data=write_jsonl(tmp_path / "chat.jsonl", CHAT), out=tmp_path).out
    scores = scores_in(tmp_path)
    assert list(scores["directions"]) == list(CHAT_TURNS)
    for direction, tokenizer in {"zh-en": "13a", "en-zh": "zh"}.items():
        rows, ours = turns_in(direction, CHAT), scores["directions"][direction]
        for metric, oracle in {"bleu": sacrebleu.BLEU(tokenize=tokenizer), "chrf": sacrebleu.CHRF()}.items():
            expected = oracle.corpus_score(turns_in(direction, CHAT_OUTPUTS["poor"]), [[row["ref"] for row in rows]])
            assert ours["poor"][metric]["score"] == pytest.approx(expected.score)
            assert ours["poor"][metric]["signature"] == str(oracle.get_signature())
        alone = score({name: turns_in(direction, texts) for name, texts in CHAT_OUTPUTS.items()}, rows).scores
        assert alone["directions"] == {direction: ours} == {direction: alone["systems"]}

    bleus = [systems["poor"]["bleu"] for systems in scores["directions"].values()]
    mean = scores["systems"]["poor"]["bleu"]
    assert mean["score"] == pytest.approx(fmean(bleu["score"] for bleu in bleus))
    assert mean["against"]["good"]["difference"] == pytest.approx(
        fmean(bleu["against"]["good"]["difference"] for bleu in bleus)
    )
    assert mean["against"]["good"]["p_value"] == 1 / 32  # six chats, however many directions they hold
    assert {name: sum(bins.values()) for name, bins in scores["bins"]["poor"]["directions"].items()} == {
        name: len(turns) for name, turns in CHAT_TURNS.items()
    }

    page = " ".join(Page(tmp_path / "report.html").texts)
    for text in (printed, page, *((tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex"))):
        assert all(f"{bleu['score']:.2f}" in text for bleu in (*bleus, mean)) and "By direction: bleu" in text
    assert f"bleu (en-zh): {bleus[1]['signature']}" in page
    with (tmp_path / "table.csv").open() as file:
        rows = {row["direction"]: float(row["bleu"]) for row in csv.DictReader(file) if row["system"] == "poor"}
    assert rows == {"zh-en": bleus[0]["score"], "en-zh": bleus[1]["score"], "mean": mean["score"]}


def test_a_direction_without_references_is_not_in_the_mean(caplog):
    rows = [row | {"ref": None} if row["src_lang"] == "zh" else row for row in CHAT]
    scores = score(CHAT_OUTPUTS["good"], rows, resamples=100).scores
    assert scores["directions"] == {"en-zh": scores["systems"]} and "zh-en has no references" in caplog.text
