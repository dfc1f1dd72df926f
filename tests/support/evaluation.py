"""What the evaluation tests share."""

import json

from tests.support.commands import read_jsonl
from tests.support.tiny_models import DEMO

LANGUAGES = {"src_lang": "en", "tgt_lang": "fr"}
LIMIT = 8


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
    """Under each condition, for documents that fit the context whole."""
    contexts = [[r["src"] for r in rows[:number] if r["doc"] == row["doc"]] for number, row in enumerate(rows)]
    return {
        "sent": [sent_prompt(row["src"]) for row in rows],
        "ctx": [ctx_prompt(row["src"], context) for row, context in zip(rows, contexts, strict=True)],
    }


def write_text(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def lines_of(path):
    return path.read_bytes().decode().split("\n")[:-1]


def scores_in(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / "scores.json").read_text(), parse_constant=refuse)
