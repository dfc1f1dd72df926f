import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cplcore.preference.guards import count_words
from cplcore.preference.records import Candidate, CandidateSet
from cplcore.preference.selection import SelectionCounts, select_pairs
from cplcore.settings import SelectSettings
from tests.support.commands import read_jsonl, shared, write_jsonl

SOURCE = "the source has just six words"


def text(name, words=6):
    return " ".join([name] * words)


def sentence(*candidates, ref="reference"):
    listed = [Candidate(condition=condition, text=own, score=score) for condition, own, score in candidates]
    return CandidateSet(doc="d", index=0, src=SOURCE, ref=ref, prompts={"sent": "S", "ctx": "C"}, candidates=listed)


def select(record, **options):
    counts = SelectionCounts()
    pairs = select_pairs(record, SelectSettings(**options), counts)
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
    record = sentence(*((c, text(name), score) for c, own in scores.items() for name, score in own.items()))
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
    ("own", "words"), [("a  b\tc", 3), ("我们喜欢音乐", 3), ("我爱 New York", 3), ("한국어 문장", 2)]
)
def test_words(own, words):
    assert count_words(own) == words


candidates = st.tuples(
    st.sampled_from(["sent", "ctx"]),
    st.sampled_from(["", SOURCE, text("a"), text("b"), text("c"), text("d", 2)]),
    st.sampled_from([0.28, 0.3, 0.35, 0.351, 0.4, 0.9]),
)


@given(st.lists(candidates, max_size=8), st.sampled_from(["paper", "released"]))
def test_every_pair_obeys_the_method_and_every_drop_is_counted(listed, preset):
    counts = SelectionCounts()
    pairs = select_pairs(sentence(*listed), SelectSettings(preset=preset), counts)
    assert len(pairs) + counts.dropped_pairs.total() == 4 and len({pair.kind for pair in pairs}) == len(pairs)
    ranked = [(condition, score) for condition, own, score in listed if own not in ("", SOURCE)]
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
