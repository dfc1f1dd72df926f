"""Contrastive sets and CXMI. The sets here are model-written, in the formats of the real ones."""

import itertools
import json
import zlib
from statistics import fmean

import numpy as np
import pytest

from cplcore import Model, evaluate, read_corpus
from cplcore.evaluation.context_use import contrastive_accuracy, read_contrastive, with_wrong_context
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.prompter import Prompter
from cplcore.runtime.errors import UserError
from cplcore.settings import Direction, EvaluateSettings, PromptSettings
from tests.support.commands import shared, write_jsonl
from tests.support.evaluation import (
    LANGUAGES,
    ctx_prompt,
    demo_rows,
    prompts_of,
    scores_in,
    sent_prompt,
    two_directions,
    write_text,
)
from tests.support.oracle import Oracle

EN_FR = Direction("en", "fr")


# ---- CXMI ----


def test_cxmi_and_its_control_equal_those_of_transformers(cpl, tiny, tmp_path):
    rows = [row | {"doc": doc} for row, doc in zip(demo_rows(), "aaaabcc", strict=False)]
    options = {"model": tiny(), "cxmi": True, "resamples": 100, "max_new_tokens": 1, **LANGUAGES, "out": tmp_path}
    cpl("eval", data=write_jsonl(tmp_path / "c.jsonl", rows), **options)
    oracle, prompts = Oracle(tiny()), prompts_of(rows)
    borrowed = [[], [4], [4, 5], [4, 5, 6], [], [], [0]]
    control = [
        ctx_prompt(row["src"], [rows[n]["src"] for n in taken]) for row, taken in zip(rows, borrowed, strict=True)
    ]

    def per_token(prompts):
        terms = [oracle.logprobs(prompt, row["ref"]) for prompt, row in zip(prompts, rows, strict=True)]
        return sum(term.sum().item() for term in terms) / sum(map(len, terms))

    alone, right, other = per_token(prompts["sent"]), per_token(prompts["ctx"]), per_token(control)
    (found,) = scores_in(tmp_path)["cxmi"].values()
    assert abs(right - other) > 1e-3
    assert found["own document"]["score"] == pytest.approx(right - alone, abs=1e-5)
    assert found["other document"]["score"] == pytest.approx(other - alone, abs=1e-5)
    assert found["own document"]["against"]["other document"]["difference"] == pytest.approx(right - other, abs=1e-5)
    assert "two documents" in cpl.fails("eval", data=write_jsonl(tmp_path / "c.jsonl", rows[:4]), **options)


def test_cxmis_control_takes_a_document_of_the_same_direction():
    moved = with_wrong_context(read_corpus(two_directions("apart", 2)))
    assert [sentence.document[0].doc for sentence in moved] == ["a1", "b1", "a0", "b0"]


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
    assert mix["directions"] == {name: scores["systems"] for name, scores in alone.items()}
    (cxmi,) = mix["cxmi"].values()
    for key in ("own document", "other document"):
        each = {name: next(iter(scores["cxmi"].values()))[key]["score"] for name, scores in alone.items()}
        assert {name: part[key]["score"] for name, part in cxmi["directions"].items()} == pytest.approx(each, abs=1e-5)
        assert cxmi[key]["score"] == pytest.approx(fmean(each.values()), abs=1e-5)


# ---- Contrastive sets ----


def write_set(path, content):
    path.write_text(json.dumps(content))
    return path


def accuracies(tiny, items, logprobs):
    prompter = Prompter(PromptSettings(**LANGUAGES), ChatTokenizer(tiny()))
    found = contrastive_accuracy("set", items, EvaluateSettings(resamples=100), prompter, logprobs)
    return {
        accuracy.part: (accuracy.items, {key: e.score for key, e in accuracy.by_context.items()}) for accuracy in found
    }


def by_answer(seed):
    return lambda completions, _: np.array([zlib.crc32(answer.encode(), seed) for _, answer in completions], float)


@pytest.mark.parametrize(("name", "size"), [("anaphora", 196), ("lexical-choice", 200)])
def test_a_scorer_that_ignores_context_gets_half_of_discevalmt_at_most(tiny, name, size):
    items = read_contrastive(shared(f"discevalmt/{name}.json"), EN_FR)
    assert len(items) == 200
    balanced = [item for item in items if (name, item.block) != ("anaphora", "17")]
    for seed in range(2):
        assert accuracies(tiny, balanced, by_answer(seed))["all"] == (size, {"sent": 50, "ctx": 50, "ctx+target": 50})
    by_length = accuracies(tiny, balanced, lambda completions, _: np.array([-len(a) for _, a in completions]))
    assert max(by_length["all"][1].values()) < 50  # it ties on some


def test_a_tie_is_wrong_and_voitas_set_is_read_by_distance(tiny):
    items = read_contrastive(shared("voita/lex_cohesion_dev.json"), Direction("en", "ru"))
    found = accuracies(tiny, items, lambda completions, _: np.zeros(len(completions)))
    sizes = {"all": 500, "distance 1": 198, "distance 2": 170, "distance 3": 132}
    assert found == {part: (size, {"sent": 0, "ctx": 0, "ctx+target": 0}) for part, size in sizes.items()}
    assert {item.sentence.index for item in items} == {3}


def test_accuracy_equals_that_of_transformers(cpl, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("cplcore.model.likelihood.BATCH_TOKENS", 600)
    rows, oracle, items, right = demo_rows(), Oracle(tiny()), [], {"sent": [], "ctx": [], "ctx+target": []}
    for number, (before, row) in enumerate(itertools.pairwise(rows)):
        words = row["ref"].split()
        texts = [" ".join(words[shift:] + words[:shift]) for shift in (1, 0, 2)[: 2 + number % 2]]
        targets = [f"{before['ref']} _eos {text}" for text in texts]
        items.append(
            {"src": f"{before['src']} _eos {row['src']}", "dst": targets, "true_ind": 1, "ctx_dist": 1 + number % 2}
        )
        prompts = {
            "sent": sent_prompt(row["src"]),
            "ctx": ctx_prompt(row["src"], [before["src"]]),
            "ctx+target": ctx_prompt(row["src"], [before["src"], f"[French]:{before['ref']}"]),
        }
        for context, prompt in prompts.items():
            right[context].append(np.argmax([oracle.logprobs(prompt, text).sum().item() for text in texts]) == 1)
    assert len({tuple(answers) for answers in right.values()}) > 1

    path = write_set(tmp_path / "deixis.json", items)
    printed = cpl("eval", model=tiny(), contrastive=path, **LANGUAGES, out=tmp_path)
    (found,) = scores_in(tmp_path)["contrastive"].values()
    for context, answers in right.items():
        for part, members in {"all": answers, "distance 1": answers[::2], "distance 2": answers[1::2]}.items():
            assert found["deixis"][part][context]["score"] == pytest.approx(100 * np.mean(members))
    assert "Contrastive accuracy" in printed.out and "Contrastive accuracy" in (tmp_path / "report.html").read_text()


def test_contrapro_takes_its_context_from_separate_files(cpl, tiny, tmp_path):
    def item(ref, wrong, distance):
        texts = {"src segment": "It fell.", "ref segment": f"{ref} fiel.", "src pronoun": "It", "ref pronoun": ref}
        errors = [{"contrastive": f"{pronoun} fiel."} for pronoun in wrong]
        return texts | {"errors": errors, "ante distance": distance, "document id": "film.de"}

    path = write_set(tmp_path / "contrapro.json", [item("Er", ["Sie", "Es"], 1), item("Sie", ["Er"], 7)])
    options = {"model": tiny(), "contrastive": path, "src_lang": "English", "tgt_lang": "de", "out": tmp_path / "out"}
    assert "contrapro.context.en" in cpl.fails("eval", **options)
    write_text(tmp_path / "contrapro.context.en", ["", "A tree."] * 3 + ["A door.", "Look."] * 2)
    write_text(tmp_path / "contrapro.context.de", ["", "Ein Baum."] * 3 + ["Eine Tür."])
    assert "has 10 lines" in cpl.fails("eval", **options)
    write_text(tmp_path / "contrapro.context.de", ["", "Ein Baum."] * 3 + ["Eine Tür.", "Schau."] * 2)
    first, second = read_contrastive(path, Direction("en", "de"))
    assert [(row.src, row.ref) for row in first.sentence.preceding()] == [("A tree.", "Ein Baum.")]
    assert [row.ref for row in second.sentence.preceding()] == ["Schau.", "Eine Tür."]
    assert (first.sentence.ref, first.wrong) == ("Er fiel.", ["Sie fiel.", "Es fiel."])
    assert (first.parts, second.parts) == (["it:er", "distance 1"], ["it:sie", "distance >3"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a valid contrastive set"),
        ("[]", "found no items"),
        ("7", "found no items"),
        ('{"1": {"src": ["a"], "trg": [{"correct": ["b"]}]}}', "'1.trg.0.incorrect' is missing"),
        ('[{"src": "a", "dst": ["b", "c"], "true_ind": 2}]', "true_ind"),
        ('[{"src": "a _eos b", "dst": ["b", "c"], "true_ind": 0}]', "2 source sentences, but 1"),
    ],
)
def test_a_malformed_set_is_refused(cpl, tiny, tmp_path, content, cause):
    path = write_text(tmp_path / "set.json", [content])
    error = cpl.fails("eval", model=tiny(), contrastive=path, **LANGUAGES, out=tmp_path / "out")
    assert "set.json" in error and cause in error


def test_a_sets_direction_comes_from_the_options_its_name_or_its_format(tmp_path):
    def direction(name, *given):
        item = {"src": "a _eos b", "dst": ["c _eos d", "c _eos e"], "true_ind": 0}
        (tmp_path / name).write_text(json.dumps([item]))
        return read_contrastive(tmp_path / name, Direction(*given))[0].sentence.direction

    assert direction("deixis.json", None, None) == direction("deixis.json", "en", None) == ("en", "ru")
    assert direction("deixis.cs-uk.json", None, None) == direction("deixis.json", "cs", "uk") == ("cs", "uk")
    with pytest.raises(UserError, match="give the direction"):
        direction("deixis.json", None, "uk")


def contrastive_set(kind, folder, rivals):
    """Return an item for each list of `rivals` to the right translation, "Ça va ."."""
    if kind == "voita":
        content = [
            {"src": "a _eos b", "dst": [f"c _eos {t}" for t in ("Ça va .", *wrong)], "true_ind": 0} for wrong in rivals
        ]
    elif kind == "contrapro":
        item = {"src segment": "b", "ref segment": "Ça va .", "src pronoun": "it", "ref pronoun": "ça"}
        item |= {"ante distance": 1, "document id": "d"}
        content = [item | {"errors": [{"contrastive": text} for text in wrong]} for wrong in rivals]
        for language in ("en", "fr"):
            write_text(folder / f"set.context.{language}", ["a"] * sum(1 + len(wrong) for wrong in rivals))
    else:
        targets = [{"correct": ["c", "Ça va ."], "incorrect": ["d", wrong[-1]]} for wrong in rivals]
        examples = [{"src": ["a", "b"], "trg": target} for target in targets]
        content = {"1": {"src": ["a", "b"], "trg": targets} if kind == "anaphora" else {"examples": examples}}
    return read_contrastive(write_set(folder / "set.json", content), EN_FR)


@pytest.mark.parametrize("kind", ["voita", "contrapro", "anaphora", "lexical-choice"])
def test_a_repeat_of_the_right_answer_is_no_rival(tiny, tmp_path, monkeypatch, kind):
    warnings = []
    monkeypatch.setattr(
        "cplcore.runtime.errors.log.warning", lambda message, *values: warnings.append(message % values)
    )
    rivals = [["Il va bien ."], ["Ça va .", "Il va bien ."], [" C\u0327a  va . "]]
    items = contrastive_set(kind, tmp_path, rivals)
    found = accuracies(tiny, items, lambda completions, _: np.array([-len(answer) for _, answer in completions]))
    assert found["all"] == (2, {"sent": 100, "ctx": 100, "ctx+target": 100})
    assert "dropped 1 of 3 items" in warnings[0]
    with pytest.raises(UserError, match="only repeat the right one"):
        contrastive_set(kind, tmp_path, rivals[2:])
