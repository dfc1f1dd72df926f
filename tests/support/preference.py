"""Small candidates files, filters that keep every pair, and chat messages."""

from tests.support.commands import read_jsonl, write_jsonl
from tests.support.tiny_models import DEMO

PREFERENCE_ROWS = read_jsonl(DEMO["preference"])
LOOSE_FILTERS = {"min_words": 0, "min_score": -9, "min_margin": 0, "max_margin": 9}


def candidate_values(path, key):
    """Return every candidate's `key`, or its score under that metric."""
    return [(c | c.get("scores", {}))[key] for line in read_jsonl(path) for c in line["candidates"]]


def write_candidates(path, rows=PREFERENCE_ROWS, **extra):
    lines = []
    for number, row in enumerate(rows):
        texts = [row["ref"][:cut] for cut in (10, 15, 20, 25)]
        candidates = [
            {"condition": c, "text": t, "score": len(t) / 99, **extra}
            for c, t in zip(["sent", "ctx"] * 2, texts, strict=True)
        ]
        index = sum(other["doc"] == row["doc"] for other in rows[:number])
        lines.append(row | {"index": index, "prompts": {"sent": "s", "ctx": "c"}, "candidates": candidates, **extra})
    return write_jsonl(path, lines)


def said(role, text):
    return {"role": role, "content": text}
