"""What the tests of evaluating and translating share. The texts are model-written."""

import json
import math
from html.parser import HTMLParser

import numpy as np

from cplcore import score
from cplcore.evaluation.report import Report
from cplcore.evaluation.results import Evaluation
from tests.support.commands import ROOT, read_jsonl
from tests.support.tiny_models import DEMO

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
LIMIT = 8

RELEASE_1 = ROOT / "tests/promises/0bf7843"


def demo_rows():
    return read_jsonl(DEMO["test"])


def sent_prompt(src):
    return (
        "Translate the text enclosed in triple quotes from English into French without any explanation.\n"
        f'English: """{src}"""'
    )


def ctx_prompt(src, context):
    given = "Given the provided context, translate the following English sentence to French."
    return "[English]:" + "\n".join(context) + f"\n{given}\n[English]:{src}"


def prompts_of(rows):
    """Return the prompts under each condition, for documents that fit the context whole."""
    contexts = [[r["src"] for r in rows[:number] if r["doc"] == row["doc"]] for number, row in enumerate(rows)]
    return {
        "sent": [sent_prompt(row["src"]) for row in rows],
        "ctx": [ctx_prompt(row["src"], context) for row, context in zip(rows, contexts, strict=True)],
    }


def flat(text):
    """Return the text on one line, as a translation is written."""
    return " ".join(part.strip() for part in text.splitlines() if part.strip())


# ---- Files ----


def write_text(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def lines_of(path):
    return path.read_bytes().decode().split("\n")[:-1]


def scores_in(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / "scores.json").read_text(), parse_constant=refuse)


class Page(HTMLParser):
    """The tags and texts of report.html. Reading one checks that it loads nothing."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not any(name == "src" or (name == "href" and value[0] != "#") for name, value in attributes)

    def handle_data(self, text):
        self.texts.append(text.strip())


def write_report_files(report, folder):
    folder.mkdir(exist_ok=True)
    for name, lines in report.files():
        write_text(folder / name, lines)


# ---- A mix of directions ----


_CHINESE = ["我们昨天在老城区散步了很久。", "今天的天气比昨天好得多。", "请把订单号发给我。"]

# Six chats. Every third turn is the customer's, in Chinese. The other turns name that language in two ways.
CHAT = [
    {"doc": str(n // 6), "src": _CHINESE[n // 3 % 3] + str(n), "ref": row["src"], "src_lang": "zh", "tgt_lang": "en"}
    if n % 3 == 0
    else {"doc": str(n // 6), "src": row["src"], "ref": _CHINESE[n % 3] + str(n), "src_lang": "en", "tgt_lang": "zh"}
    | ({"tgt_lang": "Chinese"} if n % 2 else {})
    for n, row in enumerate(demo_rows() * 3)
]

CHAT_TURNS = {"zh-en": range(0, 36, 3), "en-zh": [n for n in range(36) if n % 3]}

CHAT_OUTPUTS = {
    "good": [r["ref"][n % 4 :] for n, r in enumerate(CHAT)],
    "poor": [r["ref"][n % 5 + 5 :] for n, r in enumerate(CHAT)],
}

CHAT_SYSTEMS = {
    "short": [row["ref"][: 5 + n % 3] for n, row in enumerate(CHAT)],
    "whole": [row["ref"] for row in CHAT],
    "mixed": [row["ref"] + "x" * (n % 5) if n % 2 else row["ref"][n % 7 :] for n, row in enumerate(CHAT)],
}


def two_directions(layout, size):
    """Return `size` one-segment documents in each of two directions. The `layout` says what the directions share."""
    rows = []
    for n in range(size):
        first = {"doc": f"a{n}", "src": f"source {n}", "ref": f"Text {n}", "src_lang": "en", "tgt_lang": "de"}
        second = {"doc": f"b{n}", "src": f"other {n}", "ref": f"texte {n}", "src_lang": "en", "tgt_lang": "fr"}
        same = {
            "chats": {"doc": first["doc"]},
            "one source": {"src": first["src"]},
            "reversed": {"src": first["ref"], "ref": first["src"], "src_lang": "de", "tgt_lang": "en"},
        }
        rows += [first, second | same.get(layout, {})]
    return rows


def students_margin(values):
    from scipy import stats

    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def correlated_scores():
    """Return scores [100 documents, 2 directions], and the margins of their mean as pairs and as independent."""
    values = np.random.default_rng(0).normal(50, 10, (100, 1)) + np.random.default_rng(1).normal([0, 30], 3, (100, 2))
    return values, students_margin(values.mean(1)), math.hypot(*map(students_margin, values.T)) / 2


# ---- Simple metrics ----


def by_length(sources, outputs, references):
    return [len(text) / 100 for text in outputs]


def distance(sources, outputs, references):
    return [abs(len(text) - len(reference)) / 100 for text, reference in zip(outputs, references, strict=True)]


by_length.needs_reference = False


def report_with_an_undefined_metric(systems, rows, out, **options):
    """Score by `by_length`, by `distance`, for which lower is better, and by a metric `names` that is undefined."""
    score(systems, rows, metrics=[by_length, distance], out=out, **options)
    evaluation = Evaluation.read(out)
    evaluation.lower_is_better = ["distance"]
    for output in evaluation.outputs.values():
        missing = output.scores["distance"].model_copy(update={"score": math.nan})
        output.scores["names"] = missing.model_copy(update={"directions": dict.fromkeys(CHAT_TURNS, missing)})
    return Report({"": evaluation}, [""], standalone=True)
