"""The counts and the example that a report gives for a rule. The texts are model-written."""

import pytest

import cplcore
from cplcore.evaluation.report import Report
from cplcore.evaluation.results import Evaluation, mean_of_seeds
from tests.support.evaluation import LANGUAGES, Page, by_length, demo_rows, lines_of

ROWS = [{"doc": str(n // 2), "src": f"Line {n}.", "ref": f"Zeile {n}."} for n in range(60)]


def shouts(sources, outputs, references):
    return [output.isupper() for output in outputs]


def shouting_in(lines):
    return [f"<B>ZEILE {n}" if n in lines else f"<b>Zeile {n}" for n in range(len(ROWS))]


def last_paragraph(report):
    return str(report).split("\n\n")[-1].splitlines()


@pytest.mark.parametrize(
    ("old", "new", "verdict", "counts", "example"),
    [
        ([0, 1], range(1, 40), "better", "2 of 60 sentences pass in old, and 39 in new", 2),
        (range(3, 50), [0, 3], "worse", "47 of 60 sentences pass in old, and 2 in new", 4),
    ],
)
def test_the_example_is_the_first_sentence_that_went_the_way_of_the_count(tmp_path, old, new, verdict, counts, example):
    systems = {"old": shouting_in(old), "new": shouting_in(new)}
    summary, *texts = last_paragraph(cplcore.score(systems, ROWS, metrics=[by_length, shouts], out=tmp_path))
    assert summary == f"new makes “shouts” {verdict}: {counts}."
    expected = [ROWS[example]["src"], systems["old"][example], systems["new"][example]]
    assert [line.split(maxsplit=1)[1] for line in texts] == expected
    page = Page(tmp_path / "report.html")
    assert set(expected) <= set(page.texts) and page.tags.count("meter") == 2


def test_a_count_that_hardly_moves_gets_no_example(tmp_path):
    report = cplcore.score(
        {"old": shouting_in([0, 9]), "new": shouting_in([5, 20, 31])}, ROWS, metrics=[shouts], out=tmp_path
    )
    said = "new does not change “shouts” beyond chance: 2 of 60 sentences pass in old, and 3 in new."
    page = Page(tmp_path / "report.html")
    assert last_paragraph(report) == [said] and said in page.texts and "meter" not in page.tags


def test_context_is_shown_with_the_sentence_that_it_changes(tmp_path):
    cplcore.score({"sent": shouting_in([]), "ctx": shouting_in(range(1, 60, 2))}, ROWS, metrics=[shouts], out=tmp_path)
    model = Evaluation.read(tmp_path).model_copy(update={"of_files": False})
    assert last_paragraph(Report({"mine": model}, [], standalone=False)) == [
        "Context makes “shouts” better: 0 of 60 sentences pass in mine (sent), and 30 in mine (ctx).",
        "  context      Line 0.",
        "  source       Line 1.",
        "  mine (sent)  <b>Zeile 1",
        "  mine (ctx)   <B>ZEILE 1",
    ]
    assert "sentences pass" not in str(Report({"mine": mean_of_seeds("mine", {"1": model, "2": model})}, [], False))


def test_a_rule_counts_only_the_sentences_that_it_applies_to():
    def rule(sources, outputs, references):
        return shouts(sources, outputs, references)

    rule.applies_to = lambda sentence: sentence.index == 1
    report = cplcore.score({"old": shouting_in([0]), "new": shouting_in(range(30))}, ROWS, metrics=[rule])
    assert report.scores["systems"]["new"]["rule"]["score"] == 50
    assert "0 of 30 sentences pass in old, and 15 in new" in str(report)
    rule.applies_to = lambda sentence: sentence.missing
    with pytest.raises(cplcore.UserError, match=r"test_changes.py:\d+: AttributeError"):
        cplcore.score(shouting_in([]), ROWS, metrics=[rule])


def test_outputs_that_do_not_line_up_with_the_verdict_get_no_counts(tmp_path):
    mix = [row | {"src_lang": "en", "tgt_lang": "fr" if n < 30 else "de"} for n, row in enumerate(ROWS)]
    report = cplcore.score({"old": shouting_in([]), "new": shouting_in(range(60))}, mix, metrics=[shouts])
    assert "better" in str(report) and "sentences pass" not in str(report)
    cplcore.score(shouting_in([]), ROWS, metrics=[shouts], out=tmp_path / "old")
    longer = [*ROWS, {"doc": "29", "src": "More.", "ref": ""}]
    cplcore.score([*shouting_in(range(60)), ""], longer, metrics=[shouts], out=tmp_path / "new")
    report = Report({name: Evaluation.read(tmp_path / name) for name in ("old", "new")}, ["old"], standalone=False)
    assert "better" in str(report) and "sentences pass" not in str(report)


@pytest.mark.parametrize("reader", [None, "prompt", "metric"])
def test_a_row_that_is_only_context_is_translated_only_for_its_neighbours_sake(tiny, tmp_path, monkeypatch, reader):
    rows = [row | {"ref": row["ref"] * (n % 2)} for n, row in enumerate(demo_rows()[:4])]
    monkeypatch.setattr("cplcore.metrics.base.Metric.needs_documents", reader == "metric")
    marked = [row | {"Context only": flag} for row, flag in zip(rows, [True, "false", "TRUE", ""], strict=True)]
    model = cplcore.Model(tiny(), target_before=int(reader == "prompt"), **LANGUAGES)
    whole, part = (
        cplcore.evaluate(model, data, metrics=["chrf"], max_new_tokens=4, resamples=100, out=tmp_path / name)
        for name, data in (("whole", rows), ("part", marked))
    )
    expected = [line * bool(n % 2 or reader) for n, line in enumerate(lines_of(tmp_path / "whole/ctx.txt"))]
    assert lines_of(tmp_path / "part/ctx.txt") == expected and all(expected[1::2])
    assert part.scores["systems"] == whole.scores["systems"]
    assert part.scores["checks"]["ctx"]["shares"]["empty"] == part.scores["counts"]["ctx"]["empty"] == 0
