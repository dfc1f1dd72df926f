"""`cpl translate`, `cpl eval` and `Translator` give the translations that transformers gives."""

import pytest
import sacrebleu

from cplcore import Translator, UserError
from cplcore.prompts.chat import ChatTokenizer
from tests.support.commands import finish, kill_after_results, start, write_jsonl
from tests.support.evaluation import LANGUAGES, LIMIT, demo_rows, flat, lines_of, prompts_of, scores_in, write_text
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import DEMO


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_peft_adapter(tiny(), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def expected(tiny, adapter):
    oracle = Oracle(tiny(), adapter)
    texts = {c: [flat(oracle.greedy_text(p, LIMIT)) for p in prompts] for c, prompts in prompts_of(demo_rows()).items()}
    assert texts["sent"] != texts["ctx"] and len(set(texts["ctx"])) > 3
    return texts


@pytest.fixture
def settings(tiny, adapter):
    return {"model": tiny(), "adapter": adapter, "max_new_tokens": LIMIT, **LANGUAGES}


@pytest.mark.parametrize("condition", ["sent", "ctx", None])
def test_translate_equals_transformers(cpl, settings, expected, tmp_path, condition):
    cpl("translate", **settings, data=DEMO["test"], condition=condition, out=tmp_path / "out.txt")
    assert lines_of(tmp_path / "out.txt") == expected[condition or "ctx"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.txt"]


def test_eval_equals_transformers_and_sacrebleu(cpl, settings, expected, tmp_path):
    printed = cpl("eval", **settings, data=DEMO["test"], resamples=100, out=tmp_path).out
    scores, references = scores_in(tmp_path), [[row["ref"] for row in demo_rows()]]
    for condition, texts in expected.items():
        assert lines_of(tmp_path / f"{condition}.txt") == texts
        chrf = sacrebleu.corpus_chrf(texts, references).score
        assert scores["systems"][condition]["chrf"]["score"] == pytest.approx(chrf, abs=1e-9)
        assert f"{chrf:.2f}" in printed
    assert list(scores["systems"]["ctx"]["chrf"]["against"]) == ["sent"]
    oracle = Oracle(settings["model"], settings["adapter"])
    cut_off = sum(len(oracle.greedy(prompt, LIMIT)) == LIMIT for prompt in prompts_of(demo_rows())["sent"])
    assert scores["counts"]["sent"]["cut off"] == cut_off > 0


def test_translator_equals_transformers(settings, expected):
    translator, rows = Translator(**settings), demo_rows()
    documents = [[row["src"] for row in rows if row["doc"] == doc] for doc in dict.fromkeys(r["doc"] for r in rows)]
    assert [text for texts in translator.translate_documents(documents) for text in texts] == expected["ctx"]
    assert translator.translate(documents[0], condition="sent") == expected["sent"][: len(documents[0])]
    assert translator.translate([]) == []
    assert translator.translate(["", documents[0][0]]) == ["", expected["ctx"][0]]
    with pytest.raises(TypeError, match="list of sentences"):
        translator.translate("One string.")
    with pytest.raises(UserError, match="max-new-tokens"):
        Translator(**settings | {"max_new_tokens": 0})


@pytest.mark.parametrize("mark", ["", "<d>"])
def test_the_lines_between_documents_stay(cpl, settings, expected, tmp_path, mark):
    rows, sources, wanted = demo_rows(), [], []
    for number, row in enumerate(rows):
        between = [mark] * (rows[number - 1]["doc"] != row["doc"])
        sources += [*between, row["src"]]
        wanted += [*between, expected["ctx"][number]]
    cpl("translate", **settings, data=write_text(tmp_path / "in.txt", [*sources, ""]), out=tmp_path / "out.txt")
    assert lines_of(tmp_path / "out.txt") == [*wanted, ""]


def test_an_output_with_line_breaks_is_still_one_line(cpl, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(ChatTokenizer, "decode", lambda self, tokens: "a\nb\u2028c\r\nd\x85e")
    cpl("translate", **settings, data=DEMO["test"], out=tmp_path / "out.txt")
    cpl("eval", **settings, data=DEMO["test"], out=tmp_path)
    for name in ("out.txt", "sent.txt", "ctx.txt"):
        assert (tmp_path / name).read_text().splitlines() == ["a b c d e"] * len(demo_rows())
    assert Translator(**settings).translate(["Hello."]) == ["a b c d e"]


def test_languages_come_from_the_adapter(cpl, tiny, tmp_path):
    cpl("train", objective="sft", model=tiny(), data=DEMO["sft"], **LANGUAGES, max_steps=1, batch_size=2, out=tmp_path)
    trained = {"model": tiny(), "adapter": tmp_path / "adapter", "max_new_tokens": LIMIT}
    rows = demo_rows()[:2]
    oracle = Oracle(tiny(), tmp_path / "adapter")
    wanted = [flat(oracle.greedy_text(prompt, LIMIT)) for prompt in prompts_of(rows)["ctx"]]
    data = write_jsonl(tmp_path / "test.jsonl", rows)
    cpl("translate", **trained, data=data, out=tmp_path / "out.txt")
    cpl("eval", **trained, data=data, out=tmp_path / "eval")
    assert lines_of(tmp_path / "out.txt") == lines_of(tmp_path / "eval/ctx.txt") == wanted
    assert Translator(**trained).translate([row["src"] for row in rows]) == wanted
    assert "--src-lang" in cpl.fails("translate", model=tiny(), data=data, out=tmp_path / "other.txt")


def test_inputs_are_never_overwritten(cpl, settings, tmp_path):
    source, reference = write_text(tmp_path / "sent.txt", ["Hello."]), write_text(tmp_path / "ref.txt", ["Salut."])
    assert "--out" in cpl.fails("translate", **settings, data=source, out=source)
    assert "overwrite" in cpl.fails("eval", **settings, data=source, ref=reference, out=tmp_path)
    assert lines_of(source) == ["Hello."]


@pytest.mark.slow
def test_two_ranks_equal_one(cpl, settings, expected, tmp_path):
    finish(start("translate", ranks=2, **settings, data=DEMO["test"], out=tmp_path / "out.txt"))
    assert lines_of(tmp_path / "out.txt") == expected["ctx"]

    options = settings | {"data": DEMO["test"], "rerank": "prob,oracle", "cxmi": True}
    printed = finish(start("eval", ranks=2, **options, out=tmp_path / "two"))
    assert printed.count("Counts of segments") == 1
    cpl("eval", **options, out=tmp_path / "one")
    for name in ("sent", "ctx", "prob", "oracle"):
        assert lines_of(tmp_path / f"two/{name}.txt") == lines_of(tmp_path / f"one/{name}.txt")
    one, two = scores_in(tmp_path / "one"), scores_in(tmp_path / "two")
    assert two["systems"] == one["systems"]
    (one_cxmi,), (two_cxmi,) = one["cxmi"].values(), two["cxmi"].values()
    assert two_cxmi["own document"]["score"] == pytest.approx(one_cxmi["own document"]["score"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "out", "result"), [("translate", "out.txt", "out.txt"), ("eval", "", "ctx.txt")])
def test_a_killed_run_resumes(cpl, settings, expected, tmp_path, command, out, result):
    options = settings | {"data": DEMO["test"], "out": tmp_path / out}
    finish(start(command, prelude=kill_after_results(5), **options), status=-9)
    assert not (tmp_path / result).exists() and not (tmp_path / "scores.json").exists()
    assert f"5 of {len(demo_rows()) * (2 if command == 'eval' else 1)} were already done" in cpl(command, **options).err
    assert lines_of(tmp_path / result) == expected["ctx"]
