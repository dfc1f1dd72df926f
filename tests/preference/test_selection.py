"""Which pairs are selected from scored candidates, and the guards on length and repetition."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cplcore.preference.records import Candidate, CandidateSet
from cplcore.preference.selection import (
    PairLengths,
    SelectionCounts,
    count_words,
    repetition,
    sentence_pairs,
    sign_test,
)
from cplcore.recipes.report import pair_tables
from cplcore.settings import SelectSettings
from tests.support.commands import read_jsonl, shared, write_jsonl
from tests.support.preference import LOOSE_FILTERS

SOURCE = "the source has just six words"


def text(name, words=6):
    return " ".join([name] * words)


def sentence(*candidates, ref="reference"):
    listed = [Candidate(condition=condition, text=words, score=score) for condition, words, score in candidates]
    return CandidateSet(doc="d", index=0, src=SOURCE, ref=ref, prompts={"sent": "S", "ctx": "C"}, candidates=listed)


def select(record, **options):
    counts = SelectionCounts()
    pairs = sentence_pairs(record, SelectSettings(**options), counts)
    return {p.kind: f"{p.chosen_prompt}{p.chosen[0]}>{p.rejected_prompt}{p.rejected[0]}" for p in pairs}, counts


def test_the_benchmark_pairs_are_selected_exactly(cpl, tmp_path):
    candidates = shared("cpl-wmt22/candidates.jsonl")
    printed = cpl("sample", candidates=candidates, out=tmp_path).out
    assert read_jsonl(tmp_path / "pairs.jsonl") == read_jsonl(shared("cpl-wmt22/pairs.jsonl"))
    counts = json.loads((tmp_path / "run.json").read_text())["counts"]
    assert sum(counts["dropped_pairs"].values()) == 4 * 511 - 1388
    assert all(f"{count} {reason}" in printed for reason, count in counts["dropped_pairs"].items())
    cpl("sample", candidates=candidates, preset="released", out=tmp_path)
    assert len(read_jsonl(tmp_path / "pairs.jsonl")) == 1389


def test_the_four_kinds():
    record = sentence(
        ("sent", text("a"), 0.8), ("sent", text("b"), 0.78), ("ctx", text("c"), 0.79), ("ctx", text("d"), 0.83)
    )
    assert select(record)[0] == {"sent": "Sa>Sb", "ctx": "Cd>Cc", "cross-best": "Cd>Sa", "cross-worst": "Cd>Sb"}


def test_a_tie_goes_to_sent_and_released_looks_below_it():
    record = sentence(("ctx", text("c"), 0.8), ("ctx", text("d"), 0.75), ("sent", text("a"), 0.8))
    assert select(record)[0] == {"ctx": "Cc>Cd", "cross-worst": "Sa>Cd"}
    assert select(record, preset="released")[0] == {"ctx": "Cc>Cd", "cross-best": "Sa>Cd"}


@pytest.mark.parametrize(
    ("chosen", "rejected", "words", "options", "reason"),
    [
        (0.502, 0.5, 6, {}, None),
        (0.8, 0.7, 100, {}, None),
        (0.5019, 0.5, 6, {}, "margin too small"),
        (0.8001, 0.7, 6, {}, "margin too large"),
        (0.35, 0.3, 6, {}, "score too low"),
        (0.35, 0.3, 200, {"preset": "released"}, None),
        (0.35, 0.3, 6, {"preset": "released", "floor_on": "both"}, "score too low"),
        (0.55, 0.5, 5, {}, "too short"),
        (0.55, 0.5, 101, {}, "too long"),
    ],
)
def test_the_filters_edges(chosen, rejected, words, options, reason):
    pairs, counts = select(sentence(("sent", text("a"), chosen), ("sent", text("b", words), rejected)), **options)
    assert counts.dropped_pairs[reason] == 1 if reason else pairs == {"sent": "Sa>Sb"}


def test_empty_outputs_and_copies_are_never_ranked():
    candidates = ("sent", " ", 0.9), ("sent", SOURCE, 0.85), ("sent", text("a"), 0.8), ("sent", text("b"), 0.78)
    pairs, counts = select(sentence(*candidates))
    assert pairs == {"sent": "Sa>Sb"} and counts.removed_candidates == {"empty": 1, "copied": 1}
    assert select(sentence(*candidates, ref=SOURCE))[0] == {"sent": "St>Sb"}


def cut(record, *names):
    for candidate in record.candidates:
        candidate.cut_off = candidate.text[0] in names
    return record


def test_a_cut_off_candidate_is_never_chosen_but_may_be_rejected(cpl, tmp_path):
    scores = {"sent": {"a": 0.85, "b": 0.8, "c": 0.78}, "ctx": {"d": 0.79, "e": 0.77}}
    record = sentence(*((c, text(name), score) for c, by_name in scores.items() for name, score in by_name.items()))
    assert select(cut(record, "a"))[0] == {
        "sent": "Sb>Sc",
        "ctx": "Cd>Ce",
        "cross-best": "Sb>Cd",
        "cross-worst": "Sb>Ce",
    }
    pairs, counts = select(cut(record, *"abcde"))
    assert not pairs and counts.dropped_pairs == {"cut off": 4}

    candidates = write_jsonl(tmp_path / "c.jsonl", [cut(record, *"ade").model_dump()])
    assert "dropped pairs: 1 cut off" in cpl("sample", candidates=candidates, out=tmp_path / "out").out
    marks = {pair["kind"]: pair.get("rejected_cut_off") for pair in read_jsonl(tmp_path / "out/pairs.jsonl")}
    assert marks == {"sent": None, "cross-best": True, "cross-worst": True}


@pytest.mark.parametrize(
    ("string", "words"), [("a  b\tc", 3), ("我们喜欢音乐", 3), ("我爱 New York", 3), ("한국어 문장", 2)]
)
def test_words_are_counted_in_scripts_with_and_without_spaces(string, words):
    assert count_words(string) == words


candidates = st.tuples(
    st.sampled_from(["sent", "ctx"]),
    st.sampled_from(["", SOURCE, text("a"), text("b"), text("c"), text("d", 2)]),
    st.sampled_from([0.28, 0.3, 0.35, 0.351, 0.4, 0.9]),
)


@given(st.lists(candidates, max_size=8), st.sampled_from(["paper", "released"]))
def test_every_pair_obeys_the_method_and_every_drop_is_counted(listed, preset):
    counts = SelectionCounts()
    pairs = sentence_pairs(sentence(*listed), SelectSettings(preset=preset), counts)
    assert len(pairs) + counts.dropped_pairs.total() == 4 and len({pair.kind for pair in pairs}) == len(pairs)
    ranked = [(condition, score) for condition, words, score in listed if words not in ("", SOURCE)]
    for pair in pairs:
        is_cross = pair.kind.startswith("cross")
        assert (pair.chosen_prompt != pair.rejected_prompt) == is_cross
        assert pair.chosen_score == max(score for condition, score in ranked if is_cross or condition == pair.kind)
        assert pair.chosen != pair.rejected and {pair.chosen, pair.rejected} <= {text(name) for name in "abc"}
        assert 0.002 <= round(pair.chosen_score - pair.rejected_score, 9) <= 0.1
        assert (pair.rejected_score if preset == "paper" else pair.chosen_score) > 0.3


def test_no_surviving_pair_is_an_error_that_says_why(cpl, tmp_path):
    record = sentence(("sent", text("a"), 0.9), ("sent", text("b"), 0.4)).model_dump()
    error = cpl.fails("sample", candidates=write_jsonl(tmp_path / "c.jsonl", [record]), out=tmp_path)
    assert "no pair survives" in error and "1 margin too large" in error
    assert not (tmp_path / "pairs.jsonl").exists()


# ---- Guards ----

ENGLISH = "The committee will meet again next week to discuss the budget."
GERMAN = "Der Ausschuss tritt nächste Woche erneut zusammen, um den Haushalt zu beraten."
CHINESE = "委员会将于下周再次开会讨论明年的预算问题。"


def ranked_line(texts, index=0, ref=""):
    """Return a line of candidates.jsonl that has these texts under both conditions, best first."""
    candidates = [{"condition": c, "text": t, "score": -n} for c in ("sent", "ctx") for n, t in enumerate(texts)]
    row = {"doc": "d", "index": index, "src": ENGLISH, "ref": ref}
    return row | {"prompts": {"sent": "s", "ctx": "c"}, "candidates": candidates}


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("good", [GERMAN, CHINESE])
def test_each_filter_removes_its_kind_of_fault_and_is_off_by_default(cpl, tmp_path, good, has_reference):
    texts = [good[:4] * 6, good + good[::-1], good[:6], good, good[:-2]]
    path = write_jsonl(tmp_path / "given.jsonl", [ranked_line(texts, ref=good if has_reference else "")])
    assert "removed candidates: none" in cpl("sample", candidates=path, **LOOSE_FILTERS, out=tmp_path).out
    guards = {"min_length_ratio": 0.6, "max_length_ratio": 1.5, "max_repetition": 0.3}
    cpl("sample", candidates=path, **LOOSE_FILTERS, **guards, out=tmp_path)
    removed = json.loads((tmp_path / "run.json").read_text())["counts"]["removed_candidates"]
    assert removed == {"repetitive": 2, "length ratio too high": 2, "length ratio too low": 2}
    assert {json.loads(pair)["chosen"] for pair in (tmp_path / "pairs.jsonl").read_text().splitlines()} == {good}


def test_repeating_what_the_reference_repeats_is_no_fault(cpl, tmp_path):
    assert repetition(GERMAN) == repetition("") == 0 and 0.4 < repetition(CHINESE * 2) < 0.5 < repetition("!" * 30)
    path = write_jsonl(tmp_path / "given.jsonl", [ranked_line([GERMAN * 2, GERMAN], ref=CHINESE * 2)])
    assert (
        "removed candidates: none"
        in cpl("sample", candidates=path, **LOOSE_FILTERS, max_repetition=0.1, out=tmp_path).out
    )


@pytest.mark.parametrize("votes", [(0, 1), (5, 5), (10, 0), (3, 17), (50_400, 49_600)])
def test_the_sign_test_is_scipys(votes):
    expected = pytest.importorskip("scipy.stats").binomtest(votes[0], sum(votes)).pvalue
    assert sign_test(*votes) == pytest.approx(expected, rel=1e-8)


def test_only_a_length_bias_that_is_both_large_and_certain_warns():
    warns = {(0, 0): False, (10, 0): False, (11, 0): True, (14, 6): False, (30, 70): True, (5500, 4500): False}
    assert {votes: bool(PairLengths(0, 0, *votes).warning()) for votes in warns} == warns


@pytest.mark.parametrize("sentences", [4, 12])
def test_the_lengths_are_reported_and_a_sentences_pairs_vote_once(cpl, tmp_path, sentences):
    path = write_jsonl(tmp_path / "given.jsonl", [ranked_line(["a" * 30, "b" * 20], n) for n in range(sentences)])
    printed = cpl("sample", candidates=path, **LOOSE_FILTERS, out=tmp_path)
    assert f"{3 * sentences} pairs" in printed.out and "the chosen are 50.0% longer" in printed.out
    for report in (printed.err, pair_tables({"run": tmp_path})[0].note):
        assert ("the longer text is chosen in 12 of 12" in report, "predicts" in report) == (sentences == 12,) * 2
