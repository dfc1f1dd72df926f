"""Scores, tests and reports over a mix of directions. The texts are model-written."""

import csv
import json
import math
from statistics import fmean

import numpy as np
import pytest
import sacrebleu
from scipy import stats

from cplcore import Model, evaluate, read_corpus, score
from cplcore.evaluation.context_use import in_other_documents
from cplcore.evaluation.contrastive import read_contrastive
from cplcore.evaluation.joining import joined_evaluation
from cplcore.evaluation.resampling import Resampling
from cplcore.evaluation.results import Evaluation
from cplcore.evaluation.significance import margin, p_value, ratio
from cplcore.runtime.errors import UserError
from tests.evaluation.test_report import Page
from tests.support.commands import shared, write_jsonl
from tests.support.evaluation import demo_rows, scores_in, write_text

CHINESE = ["我们昨天在老城区散步了很久。", "今天的天气比昨天好得多。", "请把订单号发给我。"]
# Six chats. Every third turn is the customer's, in Chinese, and is spelled in two ways.
CHAT = [
    {"doc": str(n // 6), "src": CHINESE[n // 3 % 3] + str(n), "ref": row["src"], "src_lang": "zh", "tgt_lang": "en"}
    if n % 3 == 0
    else {"doc": str(n // 6), "src": row["src"], "ref": CHINESE[n % 3] + str(n), "src_lang": "en", "tgt_lang": "zh"}
    | ({"tgt_lang": "Chinese"} if n % 2 else {})
    for n, row in enumerate(demo_rows() * 3)
]
OUTPUTS = {
    "good": [r["ref"][n % 4 :] for n, r in enumerate(CHAT)],
    "poor": [r["ref"][n % 5 + 5 :] for n, r in enumerate(CHAT)],
}
TURNS = {"zh-en": range(0, 36, 3), "en-zh": [n for n in range(36) if n % 3]}


def of(direction, items):
    return [items[n] for n in TURNS[direction]]


def test_the_published_chrf_of_the_wmt24_chats(cpl, tmp_path):
    folder = shared("wmt24-chat")
    cpl("eval", hyp=folder / "valid.en-de.baseline.txt", data=folder / "valid.en-de.csv", resamples=100, out=tmp_path)
    scores = scores_in(tmp_path)
    chrf = {name: own["valid.en-de.baseline.txt"]["chrf"]["score"] for name, own in scores["directions"].items()}
    assert chrf == pytest.approx({"en-de": 66.24, "de-en": 65.92}, abs=0.005)


def test_each_direction_is_scored_as_if_alone_and_by_sacrebleu(cpl, tmp_path):
    hyp = [write_text(tmp_path / name, texts) for name, texts in OUTPUTS.items()]
    printed = cpl("eval", hyp=hyp, data=write_jsonl(tmp_path / "chat.jsonl", CHAT), out=tmp_path).out
    scores = scores_in(tmp_path)
    assert list(scores["directions"]) == list(TURNS)
    for direction, tokenizer in {"zh-en": "13a", "en-zh": "zh"}.items():
        rows, ours = of(direction, CHAT), scores["directions"][direction]
        for metric, oracle in {"bleu": sacrebleu.BLEU(tokenize=tokenizer), "chrf": sacrebleu.CHRF()}.items():
            expected = oracle.corpus_score(of(direction, OUTPUTS["poor"]), [[row["ref"] for row in rows]])
            assert ours["poor"][metric]["score"] == pytest.approx(expected.score)
            assert ours["poor"][metric]["signature"] == str(oracle.get_signature())
        alone = score({name: of(direction, texts) for name, texts in OUTPUTS.items()}, rows).scores
        assert alone["directions"] == {direction: ours} == {direction: alone["systems"]}

    each, mean = [own["poor"]["bleu"] for own in scores["directions"].values()], scores["systems"]["poor"]["bleu"]
    assert mean["score"] == pytest.approx(fmean(own["score"] for own in each))
    assert mean["against"]["good"]["difference"] == pytest.approx(
        fmean(o["against"]["good"]["difference"] for o in each)
    )
    assert mean["against"]["good"]["p_value"] == 1 / 32  # six chats, however many directions they hold
    assert {name: sum(own.values()) for name, own in scores["bins"]["poor"]["directions"].items()} == {
        name: len(turns) for name, turns in TURNS.items()
    }

    page = " ".join(Page(tmp_path / "report.html").texts)
    for text in (printed, page, *((tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex"))):
        assert all(f"{own['score']:.2f}" in text for own in (*each, mean)) and "By direction: bleu" in text
    assert f"bleu (en-zh): {each[1]['signature']}" in page
    with (tmp_path / "table.csv").open() as file:
        rows = {row["direction"]: float(row["bleu"]) for row in csv.DictReader(file) if row["system"] == "poor"}
    assert rows == {"zh-en": each[0]["score"], "en-zh": each[1]["score"], "mean": mean["score"]}


def test_a_language_option_selects_the_outputs_with_their_rows(cpl, tmp_path):
    hyp, data = write_text(tmp_path / "all", OUTPUTS["poor"]), write_jsonl(tmp_path / "chat.jsonl", CHAT)
    cpl("eval", hyp=hyp, data=data, tgt_lang="en", resamples=100, out=tmp_path)
    expected = sacrebleu.corpus_chrf(of("zh-en", OUTPUTS["poor"]), [[row["ref"] for row in of("zh-en", CHAT)]])
    assert scores_in(tmp_path)["directions"]["zh-en"]["all"]["chrf"]["score"] == pytest.approx(expected.score)


def test_a_direction_without_references_is_not_in_the_mean(caplog):
    rows = [row | {"ref": None} if row["src_lang"] == "zh" else row for row in CHAT]
    scores = score(OUTPUTS["good"], rows, resamples=100).scores
    assert scores["directions"] == {"en-zh": scores["systems"]} and "zh-en has no references" in caplog.text


def test_outputs_that_name_another_direction_are_refused(cpl, tmp_path):
    rows = [{"src": "Hello.", "ref": "x", "src_lang": "en", "tgt_lang": language} for language in ("de", "fr")]
    hyp = write_jsonl(tmp_path / "hyp.jsonl", [row | {"hyp": "x"} for row in rows[::-1]])
    error = cpl.fails("eval", hyp=hyp, data=write_jsonl(tmp_path / "test.jsonl", rows), out=tmp_path / "out")
    assert "hyp.jsonl: segment 1 names the language fr" in error


def two_directions(layout, size):
    """`size` documents of one segment in each direction."""
    rows = []
    for n in range(size):
        first = {"doc": f"a{n}", "src": f"source {n}", "ref": f"Text {n}", "src_lang": "en", "tgt_lang": "de"}
        second = {"doc": f"b{n}", "src": f"other {n}", "ref": f"texte {n}", "src_lang": "en", "tgt_lang": "fr"}
        same = {
            "chats": {"doc": first["doc"]},
            "one source": {"src": first["src"]},
            "reversed": {"src": first["ref"], "ref": first["src"], "src_lang": "de", "tgt_lang": "en"},
        }
        rows += [first, second | same.get(layout, {})]
    return rows


def students_margin(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


VALUES = np.random.default_rng(0).normal(50, 10, (100, 1)) + np.random.default_rng(1).normal([0, 30], 3, (100, 2))
AS_PAIRS, AS_INDEPENDENT = students_margin(VALUES.mean(1)), math.hypot(*map(students_margin, VALUES.T)) / 2


@pytest.mark.parametrize("layout", ["apart", "chats", "one source", "reversed"])
def test_the_interval_of_the_mean_knows_which_documents_the_directions_share(layout):
    resampling = Resampling(read_corpus(two_directions(layout, 100)), range(200), 5000)
    mean = resampling.estimate(np.column_stack([VALUES.ravel(), np.ones(200)]), ratio)
    assert AS_PAIRS > 1.3 * AS_INDEPENDENT and mean.score == pytest.approx(VALUES.mean())
    assert margin(mean) == pytest.approx(AS_INDEPENDENT if layout == "apart" else AS_PAIRS, rel=0.05)


@pytest.mark.parametrize("layout", ["apart", "one source"])
def test_so_does_that_of_separate_evaluations(layout, tmp_path):
    def given(sources, outputs, references):
        return [float(text) / 100 for text in outputs]

    parts = {}
    for side, name in enumerate(("en-de", "en-fr")):
        rows = two_directions(layout, 100)[side::2]
        score(map(str, VALUES[:, side]), rows, metrics=given, resamples=5000, out=tmp_path / name)
        parts[name] = Evaluation.read(tmp_path / name)
    mean = joined_evaluation(parts).outputs["output"].scores["given"]
    assert mean.score == pytest.approx(VALUES.mean()) and list(mean.directions) == list(parts)
    assert margin(mean) == pytest.approx(AS_INDEPENDENT if layout == "apart" else AS_PAIRS, rel=0.05)


def test_a_small_direction_weighs_as_much_as_a_large_one_and_widens_the_interval():
    rows = two_directions("apart", 100)
    resampling = Resampling(read_corpus(rows[::2] + rows[1:12:2]), range(106), 5000)
    large, small = VALUES[:, 0], VALUES[:6, 1]
    mean = resampling.estimate(np.column_stack([[*large, *small], np.ones(106)]), ratio)
    assert mean.score == pytest.approx((large.mean() + small.mean()) / 2)
    assert margin(mean) == pytest.approx(math.hypot(students_margin(large), students_margin(small)) / 2, rel=0.08)


def test_a_direction_that_resamples_often_lack_proves_nothing():
    rows = [row for n, row in enumerate(two_directions("one source", 30)) if n < 4 or n % 2 == 0]
    mean = Resampling(read_corpus(rows), range(32), 1000).estimate(np.ones((32, 2)), ratio)
    assert margin(mean) == math.inf and p_value(mean) > 0.05


def test_a_model_is_evaluated_on_a_mix_as_on_each_direction(tiny):
    forth = [row | {"src_lang": "en", "tgt_lang": "fr"} for row in demo_rows()[2:6]]
    back = [
        {"doc": r["doc"] + "b", "src": r["ref"], "ref": r["src"], "src_lang": "fr", "tgt_lang": "en"} for r in forth
    ]

    def run(rows):
        options = {"cxmi": True, "rerank": ["prob", "oracle"], "max_new_tokens": 4, "resamples": 100}
        return evaluate(model, rows, metrics="chrf", **options).scores

    model = Model(tiny(), device="cpu")
    mix, alone = run(forth + back), {"en-fr": run(forth), "fr-en": run(back)}
    assert mix["directions"] == {name: own["systems"] for name, own in alone.items()}
    (cxmi,) = mix["cxmi"].values()
    for key in ("own document", "other document"):
        each = {name: next(iter(own["cxmi"].values()))[key]["score"] for name, own in alone.items()}
        assert {name: own[key]["score"] for name, own in cxmi["directions"].items()} == pytest.approx(each, abs=1e-5)
        assert cxmi[key]["score"] == pytest.approx(fmean(each.values()), abs=1e-5)


def test_cxmis_control_takes_a_document_of_the_same_direction():
    moved = in_other_documents(read_corpus(two_directions("apart", 2)))
    assert [sentence.document[0].doc for sentence in moved] == ["a1", "b1", "a0", "b0"]


def test_a_contrastive_set_has_a_direction_of_its_own(tmp_path):
    def direction(name, *given):
        item = {"src": "a _eos b", "dst": ["c _eos d", "c _eos e"], "true_ind": 0}
        (tmp_path / name).write_text(json.dumps([item]))
        return read_contrastive(tmp_path / name, *given)[0].sentence.direction

    assert direction("deixis.json", None, None) == direction("deixis.json", "en", None) == ("en", "ru")
    assert direction("deixis.cs-uk.json", None, None) == direction("deixis.json", "cs", "uk") == ("cs", "uk")
    with pytest.raises(UserError, match="give the direction"):
        direction("deixis.json", None, "uk")
