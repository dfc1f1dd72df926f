"""One report over several folders: its tables and charts."""

import csv
import re

import numpy as np
import pytest

from cplcore.evaluation.report import CHART_HEIGHT, Background, Report, histogram, line_chart
from cplcore.evaluation.results import Evaluation
from cplcore.recipes.report import pair_tables, training_charts
from tests.support.commands import write_jsonl
from tests.support.evaluation import LANGUAGES, LIMIT, Page, demo_rows, scores_in, write_report_files, write_text
from tests.support.tiny_models import DEMO

HOSTILE = ["<script>alert(1)<script>", "=1+1", r"\input{x}", "[a|b](c) *d* 5% $e_f", "@g\x1b[2J\nh"]


def test_a_report_over_several_stages(cpl, tiny, tmp_path):
    options = {"data": DEMO["test"], "max_new_tokens": LIMIT, "resamples": 100, **LANGUAGES}
    cpl("eval", model=tiny(), **options, out=tmp_path / "base")
    cpl("eval", model=tiny("qwen2"), **options, rerank="oracle", out=tmp_path / "new")
    cpl("eval", model=tiny(), **options, condition="ctx", out=tmp_path / "same")
    cpl("eval", model=tiny(), **options | {"data": DEMO["preference"]}, condition="sent", out=tmp_path / "elsewhere")
    texts = {"chosen_prompt": "p", "chosen": "a b c", "rejected_prompt": "p", "rejected": "a"}
    pairs = [
        {"doc": "d", "index": 0, "kind": "ctx", "chosen_score": s, "rejected_score": 0.4, **texts} for s in (0.5, 0.7)
    ]
    write_jsonl(tmp_path / "pairs.jsonl", pairs)
    write_jsonl(tmp_path / "run.json", [{"counts": {"dropped_pairs": {"too short": 417}}}])
    steps = [{"step": 1, "loss": 2.0, "ctx/accuracy": 0.5}, {"step": 2, "loss": float("nan"), "valid/loss": 1.5}]
    write_jsonl(tmp_path / "metrics.jsonl", steps)

    folders = {name: tmp_path / name for name in ("base", "new", "same", "elsewhere")}
    published = {"new": {"sent": {"comet": 87.99}, "prob": {"comet": 88.19}}}
    background = Background(pair_tables({"S": tmp_path}), training_charts({"T": tmp_path}), "A note.", published)
    report = Report({name: Evaluation.read(folder) for name, folder in folders.items()}, ["base"], False, background)
    write_report_files(report, tmp_path / "all")
    printed = str(report)

    systems = scores_in(tmp_path / "all")["systems"]
    assert {name: list(scores["chrf"]["against"]) for name, scores in systems.items()} == {
        "base (sent)": [],
        "base (ctx)": ["base (sent)"],
        "new (sent)": ["base (sent)"],
        "new (ctx)": ["new (sent)", "base (ctx)"],
        "new (oracle)": ["new (sent)", "base (sent)"],
        "same (ctx)": ["base (ctx)"],
        "elsewhere (sent)": [],
    }
    assert systems["same (ctx)"]["chrf"]["against"]["base (ctx)"]["p_value"] == 1
    ours = systems["new (ctx)"]["chrf"]
    assert ours["score"] == scores_in(tmp_path / "new")["systems"]["ctx"]["chrf"]["score"]
    assert ours["against"]["base (ctx)"]["difference"] == ours["score"] - systems["base (ctx)"]["chrf"]["score"]

    page = Page(tmp_path / "all/report.html")
    exports = [(tmp_path / f"all/table.{suffix}").read_text() for suffix in ("md", "tex")]
    for text in (printed, *exports, " ".join(page.texts)):
        assert all(shown in text for shown in (f"{ours['score']:.2f}", "new (published)", "87.99", "88.19"))
    assert {"A note.", "T: loss", "T: accuracy", "60.00", "40.00", "417"} <= set(page.texts)
    with (tmp_path / "all/table.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["system"] == "new")
    assert (float(row["chrf ctx"]), float(row["chrf ctx margin"])) == (ours["score"], ours["margin"])
    assert float(row["chrf ctx p against baseline"]) == ours["against"]["base (ctx)"]["p_value"]


def test_names_and_sentences_stay_text(cpl, tmp_path):
    rows = [row | {"src": "</script><script>alert(2)</script><!--"} for row in demo_rows()]
    hyp = [write_text(tmp_path / name, [f"</script><img src=x> {n}"] * len(rows)) for n, name in enumerate(HOSTILE)]
    data = write_jsonl(tmp_path / "c.jsonl", rows)
    printed = cpl("eval", hyp=hyp, data=data, resamples=100, tgt_lang="fr", out=tmp_path).out
    assert list(scores_in(tmp_path)["systems"]) == HOSTILE
    assert all(name in printed for name in HOSTILE[:4]) and "\x1b" not in printed

    page = Page(tmp_path / "report.html")
    assert page.tags.count("script") == 2 and "img" not in page.tags and set(HOSTILE) <= set(page.texts)

    with (tmp_path / "table.csv").open() as file:
        names = [row["system"] for row in csv.DictReader(file)]
    assert names == [HOSTILE[0], "'=1+1", *HOSTILE[2:4], "'@g [2J h"]

    markdown = (tmp_path / "table.md").read_text()
    assert "<" not in markdown and r"\[a\|b\](c) \*d\* 5% \$e\_f" in markdown and r"\\input{x}" in markdown

    latex = (tmp_path / "table.tex").read_text()
    assert r"\textbackslash{}input\{x\}" in latex and r"{[}a\textbar{}b](c) {*}d{*} 5\% \$e\_f" in latex
    ours = {"begin", "end", "centering", "caption", "hline", "pm"}
    assert set(re.findall(r"\\([a-z]+)", latex)) <= ours | {"textbackslash", "textless", "textgreater", "textbar"}


def test_the_histogram_holds_every_gain():
    chart = histogram("", "", np.array([-1000, *[-4] * 9, *[0.1] * 40, *[9] * 50, np.nan]))
    assert [bar.label for bar in chart.bars if bar.height] == ["≤ -10: 1", "-4: 9", "0: 40", "9: 50"]


@pytest.mark.parametrize("points", [[(1, 0.0)], [(1, 3.0), (2, 3.0)], [(n, (-1) ** n * n) for n in range(1, 5001)]])
def test_a_curve_stays_inside_its_axes(points):
    (line,) = line_chart("", "", {"loss": points}).lines.values()
    assert len(line) == min(len(points), 200) and all(0 <= y <= CHART_HEIGHT for _, y in line)
