"""Filters on length and repetition, and the warning that length predicts the choice."""

import json

import pytest

from cplcore.preference.guards import PairLengths, repetition, sign_test
from cplcore.recipes.background import pair_tables
from tests.preference.test_sample import LOOSE
from tests.support.commands import write_jsonl

SOURCE = "The committee will meet again next week to discuss the budget."
GERMAN = "Der Ausschuss tritt nächste Woche erneut zusammen, um den Haushalt zu beraten."
CHINESE = "委员会将于下周再次开会讨论明年的预算问题。"


def line(texts, index=0, ref=""):
    """The first is the best."""
    candidates = [{"condition": c, "text": t, "score": -n} for c in ("sent", "ctx") for n, t in enumerate(texts)]
    row = {"doc": "d", "index": index, "src": SOURCE, "ref": ref}
    return row | {"prompts": {"sent": "s", "ctx": "c"}, "candidates": candidates}


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("good", [GERMAN, CHINESE])
def test_each_filter_removes_its_own_and_is_off_by_default(cpl, tmp_path, good, has_reference):
    texts = [good[:4] * 6, good + good[::-1], good[:6], good, good[:-2]]
    path = write_jsonl(tmp_path / "own.jsonl", [line(texts, ref=good * has_reference)])
    assert "removed candidates: none" in cpl("sample", candidates=path, **LOOSE, out=tmp_path).out
    guards = {"min_length_ratio": 0.6, "max_length_ratio": 1.5, "max_repetition": 0.3}
    cpl("sample", candidates=path, **LOOSE, **guards, out=tmp_path)
    removed = json.loads((tmp_path / "run.json").read_text())["counts"]["removed_candidates"]
    assert removed == {"repetitive": 2, "length ratio too high": 2, "length ratio too low": 2}
    assert {json.loads(pair)["chosen"] for pair in (tmp_path / "pairs.jsonl").read_text().splitlines()} == {good}


def test_repeating_what_the_reference_repeats_is_no_fault(cpl, tmp_path):
    assert repetition(GERMAN) == repetition("") == 0 and 0.4 < repetition(CHINESE * 2) < 0.5 < repetition("!" * 30)
    path = write_jsonl(tmp_path / "own.jsonl", [line([GERMAN * 2, GERMAN], ref=CHINESE * 2)])
    assert "removed candidates: none" in cpl("sample", candidates=path, **LOOSE, max_repetition=0.1, out=tmp_path).out


@pytest.mark.parametrize("votes", [(0, 1), (5, 5), (10, 0), (3, 17), (50_400, 49_600)])
def test_the_sign_test_is_scipys(votes):
    expected = pytest.importorskip("scipy.stats").binomtest(votes[0], sum(votes)).pvalue
    assert sign_test(*votes) == pytest.approx(expected, rel=1e-8)


def test_only_a_lean_that_is_both_large_and_certain_warns():
    warns = {(0, 0): False, (10, 0): False, (11, 0): True, (14, 6): False, (30, 70): True, (5500, 4500): False}
    assert {votes: bool(PairLengths(0, 0, *votes).warning()) for votes in warns} == warns


@pytest.mark.parametrize("sentences", [4, 12])
def test_the_lengths_are_reported_and_a_sentences_pairs_vote_once(cpl, tmp_path, sentences):
    path = write_jsonl(tmp_path / "own.jsonl", [line(["a" * 30, "b" * 20], n) for n in range(sentences)])
    printed = cpl("sample", candidates=path, **LOOSE, out=tmp_path)
    assert f"{3 * sentences} pairs" in printed.out and "the chosen are 50.0% longer" in printed.out
    for place in (printed.err, pair_tables({"run": tmp_path})[0].note):
        assert ("the longer text is chosen in 12 of 12" in place, "predicts" in place) == (sentences == 12,) * 2
