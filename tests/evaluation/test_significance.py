"""The bootstrap's intervals and tests, against Student's t and simulations."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.significance import rejections
from cplcore import read_corpus, score
from cplcore.evaluation.significance import Bootstrap, Resampling, difference, margin, p_value, ratio
from tests.support.commands import write_jsonl
from tests.support.evaluation import correlated_scores, scores_in, students_margin, two_directions


def mean(bootstrap, values):
    return bootstrap.estimate(np.column_stack([values, np.ones(len(values))]), ratio)


@pytest.mark.parametrize("documents", [6, 12, 120])
def test_the_false_positive_rate_is_near_the_level(documents):
    assert 0.02 < rejections(documents, by_document=True, trials=600, resamples=400) < 0.08


def test_resampling_sentences_would_give_too_many_false_positives():
    assert rejections(30, by_document=False, trials=200) > 0.12


def test_a_real_gain_is_found():
    assert rejections(120, by_document=True, gain=1.0, trials=50) > 0.95


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 100)), min_size=1, max_size=30), st.floats(0, 1e-6))
def test_a_system_never_differs_from_itself(segments, rounding):
    docs, values = zip(*segments, strict=True)
    first, second = (mean(Bootstrap(docs, 100), np.array(values) + noise) for noise in (0, rounding))
    assert p_value(difference(first, second)) == 1


@pytest.mark.parametrize("size", [8, 300])
def test_the_interval_is_near_students(size):
    values = np.random.default_rng(0).normal(50, 10, size)
    estimate = mean(Bootstrap(range(size), 20_000), values)
    assert estimate.score == pytest.approx(values.mean())
    assert margin(estimate) == pytest.approx(stats.t.ppf(0.975, size - 1) * stats.sem(values), rel=0.03)


def test_one_segment_gives_no_interval_and_no_significance():
    estimate = mean(Bootstrap([0], 100), [7.0])
    assert (estimate.score, p_value(estimate)) == (7, 1) and margin(estimate) > 1e300


def test_a_few_documents_that_agree_prove_no_more_than_a_sign_test():
    assert p_value(mean(Bootstrap("abc", 1000), [5.0] * 3)) == stats.binomtest(3, 3).pvalue


def test_estimates_of_other_data_or_settings_are_not_paired():
    one, other = (mean(Bootstrap("aab", 100, data), [1.0, 2.0, 3.0]) for data in ("one", "other"))
    assert difference(one, other) is None
    assert difference(one, one.model_copy(update={"signature": "tok:zh"})) is None


# ---- Documents or segments as units ----


def gain(tmp_path, blank_lines):
    """Return one system's gain over another on 60 lines, where documents start at the `blank_lines`."""
    references = [f"sentence number {n} of the text" for n in range(60)]
    systems = {"old": [ref[: 12 + n % 7] for n, ref in enumerate(references)]}
    systems["new"] = [ref[: 14 + n % 11] for n, ref in enumerate(references)]
    sizes = np.diff([0, *blank_lines, 60])
    rows = zip(np.repeat(range(len(sizes)), sizes), references, strict=True)
    data = write_jsonl(tmp_path / "test.jsonl", [{"doc": f"d{doc}", "src": "x", "ref": ref} for doc, ref in rows])
    score(systems, data, metrics="chrf", out=tmp_path / "out")
    return scores_in(tmp_path / "out")["differences"]["new"]["metrics"]["chrf"]


@pytest.mark.parametrize("blank_lines", [[30], [10, 20, 30, 40], [1, 2, 3, 4, 5, 6, 7]])
def test_stray_blank_lines_change_no_interval(tmp_path, blank_lines):
    whole = gain(tmp_path, [])
    assert gain(tmp_path, blank_lines) == whole and whole["verdict"] == "better"


def test_six_documents_are_enough_to_be_the_units(tmp_path):
    assert gain(tmp_path, [10, 20, 30, 40, 50])["p_value"] == stats.binomtest(6, 6).pvalue


# ---- The mean of several directions ----


@pytest.mark.parametrize("layout", ["apart", "chats", "one source", "reversed"])
def test_the_interval_of_the_mean_knows_which_documents_the_directions_share(layout):
    values, as_pairs, as_independent = correlated_scores()
    resampling = Resampling(read_corpus(two_directions(layout, 100)), range(200), 5000)
    mean = resampling.estimate(np.column_stack([values.ravel(), np.ones(200)]), ratio)
    assert as_pairs > 1.3 * as_independent and mean.score == pytest.approx(values.mean())
    assert margin(mean) == pytest.approx(as_independent if layout == "apart" else as_pairs, rel=0.05)


def test_a_small_direction_weighs_as_much_as_a_large_one_and_widens_the_interval():
    rows = two_directions("apart", 100)
    resampling = Resampling(read_corpus(rows[::2] + rows[1:12:2]), range(106), 5000)
    values, _, _ = correlated_scores()
    large, small = values[:, 0], values[:6, 1]
    mean = resampling.estimate(np.column_stack([[*large, *small], np.ones(106)]), ratio)
    assert mean.score == pytest.approx((large.mean() + small.mean()) / 2)
    assert margin(mean) == pytest.approx(math.hypot(students_margin(large), students_margin(small)) / 2, rel=0.08)


def test_the_mean_has_no_interval_if_many_resamples_lack_a_direction():
    rows = [row for n, row in enumerate(two_directions("one source", 30)) if n < 4 or n % 2 == 0]
    mean = Resampling(read_corpus(rows), range(32), 1000).estimate(np.ones((32, 2)), ratio)
    assert margin(mean) == math.inf and p_value(mean) > 0.05
