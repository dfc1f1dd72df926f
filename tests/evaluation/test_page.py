"""report.html in a real browser. The texts are model-written."""

import random
import re
import shutil

import pytest

from cplcore import score
from cplcore.evaluation.report import Report
from cplcore.evaluation.results import Evaluation
from tests.support.commands import write_jsonl
from tests.support.evaluation import (
    CHAT,
    CHAT_SYSTEMS,
    CHAT_TURNS,
    RELEASE_1,
    report_with_an_undefined_metric,
    write_report_files,
    write_text,
)

pytestmark = pytest.mark.slow
SENTENCES = 6000

TEXTS = [
    ("Вчера мы долго гуляли по старому городу", "гуляли", "бродили"),
    ("我们昨天在老城区散步了很久", "昨天", "今天"),
    ("कल हम पुराने शहर में देर तक घूमते रहे", "शहर", "नगर"),
]

HOSTILE = r"</script><script>document.title='ran'</script><img src=x onerror=alert(1)> =1+1 \input{x}"

HOSTILE_NAME = r"<script>=1+1 \input{x}"

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def open_page(browser):
    """Opens a page offline. The test fails if the page logs, throws or requests anything."""
    page, events = browser.new_context(offline=True, viewport={"width": 1100, "height": 900}).new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda detail: events.append(detail))
    page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request))

    def opened(path):
        page.goto(path.as_uri())
        page.wait_for_selector("#comparison")
        return page

    yield opened
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert (page.title(), page.locator("img").count(), events) == ("CPL report", 0, [])


@pytest.fixture
def report(cpl, tmp_path):
    rng, rows, first, second = random.Random(0), [], [], []
    for number in range(SENTENCES):
        reference, word, other = TEXTS[number % 3]
        rows.append({"doc": f"doc-{number // 20}", "src": f"We walked, part {number}.", "ref": reference})
        for outputs, text in zip(
            (first, second), rng.sample([reference, reference.replace(word, other)], 2), strict=True
        ):
            outputs.append(text)
    rows[4242]["src"], first[4242], second[4242] = HOSTILE, TEXTS[0][0], HOSTILE
    hyp = [write_text(tmp_path / "first", first), write_text(tmp_path / HOSTILE_NAME, second)]
    cpl("eval", hyp=hyp, data=write_jsonl(tmp_path / "corpus.jsonl", rows), tgt_lang="zh", out=tmp_path)
    return tmp_path / "report.html"


def test_the_page_works_offline_at_full_size(open_page, report):
    page = open_page(report)
    gained, lost = page.locator("#gained article"), page.locator("#lost article")

    assert f"differ in {SENTENCES} of" in page.inner_text("#found") and gained.count() == lost.count() == 2
    assert page.locator("#system option").all_text_contents() == ["first", HOSTILE_NAME]
    worst = lost.first.locator("dd").all_inner_texts()
    assert worst == ["We walked, part 4240.\nWe walked, part 4241.", HOSTILE, TEXTS[0][0], TEXTS[0][0], HOSTILE]
    page.click("#lost button")
    assert (gained.count(), lost.count()) == (2, 12)

    for _, word, other in TEXTS:
        page.fill("#search", other.upper())
        assert re.search("; (2000|1999) match", page.inner_text("#found"))
        assert [gained.first.locator(tag).all_inner_texts() for tag in ("del", "ins")] == [[other], [word]]
    page.fill("#search", "no such text")
    assert page.locator("article").count() == 0 and page.is_hidden("#lost button")
    page.fill("#search", "")


def test_any_baseline_in_any_direction(open_page, tmp_path):
    write_report_files(report_with_an_undefined_metric(CHAT_SYSTEMS, CHAT, tmp_path), tmp_path)
    page = open_page(tmp_path / "report.html")
    assert [page.input_value(name) for name in ("#system", "#baseline")] == ["mixed", "short"]

    # The page was written for another baseline, and must agree with a report that was made for this one.
    scores = report_with_an_undefined_metric(CHAT_SYSTEMS, CHAT, tmp_path / "other", baseline="whole").scores
    page.select_option("#baseline", "whole")
    page.click("#others summary")
    page.click("#others button:text('short')")
    assert page.inner_text("#answer").strip() == "Worse on by_length and distance. No score for names."
    assert "short is 0." in page.inner_text("#cautions")
    page.select_option("#system", "mixed")
    for direction, gaps in scores["differences"]["mixed"]["directions"].items():
        page.select_option("#direction", direction)
        for row, gap in zip(page.locator(".metric").all_inner_texts()[:2], gaps.values(), strict=False):
            shown = [float(number) for number in re.findall(r"-?\d+\.\d\d", row)]
            expected = [gap["difference"] + side * gap["margin"] for side in (0, -1, 1)]
            assert [shown[0], *shown[3:]] == pytest.approx(expected, abs=0.006) and gap["verdict"] in row
        ratio = scores["checks"]["mixed"]["directions"][direction]["length_ratio"]
        assert f"mixed\t{ratio:.2f}" in page.inner_text("#checks")
        differing = sum(CHAT_SYSTEMS["mixed"][n] != CHAT_SYSTEMS["whole"][n] for n in CHAT_TURNS[direction])
        assert f"differ in {differing} of {len(CHAT_TURNS[direction])} " in page.inner_text("#found")
        assert {text.split()[-1] for text in page.locator("article h4").all_inner_texts()} == {direction}


def test_a_recipes_models_and_outputs_that_cannot_be_compared(open_page, tmp_path, monkeypatch):
    score({"other": [row["ref"] for row in CHAT]}, CHAT, metrics="chrf", resamples=100, out=tmp_path / "chat")
    folders = {"chat": tmp_path / "chat", "SFT": RELEASE_1 / "recipe/eval-sft", "base": RELEASE_1 / "recipe/eval-base"}
    evaluations = {name: Evaluation.read(folder) for name, folder in folders.items()}
    write_report_files(Report(evaluations, ["SFT"], False), tmp_path / "all")
    page = open_page(tmp_path / "all/report.html")
    assert [page.input_value(name) for name in ("#system", "#baseline")] == ["base (ctx)", "SFT (ctx)"]
    assert page.inner_text("#answer").startswith("Cannot tell")
    page.select_option("#system", "base (sent)")
    texts = [evaluations["SFT"].outputs["ctx"].texts, evaluations["base"].outputs["sent"].texts]
    card = page.locator("article").first
    number = int(re.search(r"segment (\d+)", card.locator("h4").text_content())[1]) - 1
    assert card.locator("dd").all_text_contents()[-2:] == [outputs[number] for outputs in texts]

    page.select_option("#baseline", "chat (other)")
    assert "cannot be compared" in page.inner_text("#answer") and page.is_hidden("#lists")

    monkeypatch.setattr("cplcore.evaluation.report._MAX_CHARACTERS", 10)
    write_report_files(Report(evaluations, ["SFT"], False), tmp_path / "large")
    page = open_page(tmp_path / "large/report.html")
    assert page.inner_text("#answer").startswith("Cannot tell") and "too many to list" in page.inner_text("#found")
