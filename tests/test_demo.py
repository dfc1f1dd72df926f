"""`make demo`: its two rules, its texts, and what it shows. The texts are model-written."""

import json
import re

import pytest

import cplcore
from cplcore.demo import gender, informal
from cplcore.recipes.recipe_file import SHIPPED
from tests.support.evaluation import Page, scores_in


@pytest.mark.parametrize(
    ("output", "is_right"),
    [
        ("Die Kundin wartet.", True),
        ("Eine KUNDIN ist da", True),
        ("Der Kunde wartet.", False),
        ("Der Kundin wartet.", False),
        ("Jemand wartet.", False),
    ],
)
def test_a_gender_needs_a_word_of_its_own_and_none_of_the_other(output, is_right):
    assert gender([""], [output], ["Die Kundin wartet."], [{"flipped": "Der Kunde wartet."}]) == [is_right]


def test_the_house_rule_wants_du_with_its_verb():
    kept = ["Hast du Zeit?", "Du weißt es.", "Dein Rad ist da.", "Wir rufen dich an."]
    broken = ["Haben Sie Zeit?", "Haben du Zeit?", "Das ist du.", "Kannst du Ihr Rad holen?", "Dusche gibt es.", ""]
    assert informal([], kept + broken, []) == [True] * len(kept) + [False] * len(broken)


def test_no_held_out_sentence_is_trained_on_and_only_context_tells_its_gender(cpl, tmp_path):
    cpl("run", "quickstart", only="split", out=tmp_path)
    sft, preference, test = (cplcore.read_corpus(tmp_path / f"split/{n}.jsonl") for n in ("sft", "preference", "test"))
    assert len(sft) + len(preference) + len(test) == len(cplcore.read_corpus(SHIPPED / "quickstart.tsv", tgt_lang="de"))
    assert not {s.src for s in test} & {s.src for s in (*sft, *preference) if s.ref}
    people = {(s.src, s.ref, s.fields["flipped"]) for s in test if gender.applies_to(s)}
    assert len(people) == 40 and people == {(src, flipped, ref) for src, ref, flipped in people}
    assert all(informal([], [s.ref for s in test if informal.applies_to(s) and s.ref], []))
    assert not any(informal([], [s.ref for s in preference], []))


@pytest.mark.slow
def test_context_settles_the_gender_and_the_preference_stage_teaches_the_rule(cpl, tmp_path):
    printed = cpl("run", "quickstart", out=tmp_path).out
    assert json.loads((tmp_path / "cpl/adapter/cpl.json").read_text())["learned_context"]
    for title, least_gain in (("Context makes “gender” better", 12), ("CPL makes “informal” better", 12)):
        before, after = map(int, re.search(rf"{title}: (\d+) of 40 sentences pass in .*, and (\d+)", printed).groups())
        assert after - before >= least_gain and title in Page(tmp_path / "report.html").texts
    assert scores_in(tmp_path)["differences"]["CPL (ctx)"]["metrics"]["chrf"]["verdict"] != "worse"
