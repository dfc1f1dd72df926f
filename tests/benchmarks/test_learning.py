"""The controlled task is what it claims to be, and models learn it. Encoder-decoders learn from scratch."""

import json
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import pytest

from benchmarks.learning import controlled
from benchmarks.learning.language import Language
from tests.support.commands import ROOT
from tests.support.tiny_models import DEMO


@pytest.mark.parametrize("seed", range(3))
def test_a_pronoun_follows_from_the_previous_sentence_alone(seed):
    rows = list(Language(seed).documents("d", 3000))
    pairs = [
        (a["src"].split(), b["src"].split(), b["ref"].split()[3]) for a, b in pairwise(rows) if a["doc"] == b["doc"]
    ]
    assert len({(before[1], pronoun) for before, _, pronoun in pairs}) == len({before[1] for before, _, _ in pairs})
    for position in range(5):
        # The best guess from one word of the sentence itself, learned on one half and tried on the other.
        seen = Counter((words[position], pronoun) for _, words, pronoun in pairs[::2])
        guess = {word: pronoun for (word, pronoun), _ in reversed(seen.most_common())}
        right = [guess.get(words[position]) == pronoun for _, words, pronoun in pairs[1::2]]
        assert sum(right) / len(right) == pytest.approx(1 / 3, abs=0.03)


def test_the_error_rate_changes_only_the_false_friends():
    language = Language(0)
    clean, faulty = list(Language(0).documents("d", 500)), list(language.documents("d", 500, error_rate=0.6))
    assert [row["src"] for row in clean] == [row["src"] for row in faulty]
    words = [
        w for a, b in zip(clean, faulty, strict=True) for w in zip(a["ref"].split(), b["ref"].split(), strict=True)
    ]
    wrong = [(right, written) for right, written in words if right != written]
    assert set(wrong) == set(language.false_friends.items())
    assert len(wrong) / sum(right in language.false_friends for right, _ in words) == pytest.approx(0.6, abs=0.04)


def test_listing_every_pronoun_is_no_right_answer():
    language = Language(0)
    right, wrong, _ = (form for _, form in language.pronouns)
    outputs = [f"a {right}", wrong, f"{right} {wrong}", "a", right]
    assert language.pronoun_accuracy(outputs, [right] * 4 + ["no pronoun"]) == 25
    assert [language.equal_but_for_pronouns(f"a {wrong}", text) for text in outputs] == [True] + [False] * 4


def test_each_failed_check_is_named():
    def system(sent, ctx, pairs):
        return {"sent": {"pronouns": sent}, "ctx": {"pronouns": ctx}, "pair_accuracy": {"all": pairs}}

    assert not list(controlled.failed_checks({"joint SFT": system(24, 90, 60), "CPL": system(43, 99, 61)}))
    assert len(list(controlled.failed_checks({"joint SFT": system(23, 90, 60), "CPL": system(44, 89, 60)}))) == 4


@pytest.mark.slow
def test_cpl_learns_the_controlled_task(tmp_path):
    words = f"-m benchmarks.learning.controlled --seeds 0 --only eval-cpl --out {tmp_path / 'result.json'}"
    subprocess.run([sys.executable, *words.split()], cwd=ROOT, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    sft, cpl = result["seeds"]["0"].values()
    assert not result["failed_checks"], json.dumps(result)
    assert cpl["without_guesses"]["all"] > sft["without_guesses"]["all"] + 10
    assert all(cpl[condition]["chrf"] > sft[condition]["chrf"] + 5 for condition in ("sent", "ctx"))


@pytest.mark.slow
def test_from_scratch_ours_learns_as_transformers_does(tmp_path):
    words = f"-m benchmarks.learning.scratch {DEMO['test']} {DEMO['test']} --tgt-lang fr --steps 150 --width 64"
    words += f" --layers 1 --vocab-size 400 --systems Transformer transformers --out {tmp_path}"
    subprocess.run([sys.executable, *words.split()], cwd=ROOT, check=True)
    ours, theirs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert ours["parameters"] == theirs["parameters"] and min(ours["chrf"], theirs["chrf"]) > 25
