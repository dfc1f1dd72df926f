"""What the two experiments share: their options, and running a recipe to tune or to test."""

import argparse
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.support import harness
from cplcore.cli.options import RunOptions
from cplcore.recipes import pipeline
from cplcore.runtime.files import json_line, write_lines

Row = dict[str, Any]


def parse_arguments(description: str | None, name: str) -> argparse.Namespace:
    parser = harness.make_parser(description, f"runs/benchmarks/{name}")
    add = parser.add_argument
    add("train", type=Path, help="the corpus to train and validate on")
    add("test", type=Path, help="the corpus to test on")
    add("--tune", nargs="+", metavar="LR", help="try these learning rates with one seed, on validation data")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="change the recipe, as with `cpl run`")
    add("--ranks", type=int, default=1, help="worker processes (%(default)s)")
    return parser.parse_args()


def context_row(doc: str, src: str) -> Row:
    return {"doc": doc, "src": src, "context_only": True}


def run(recipe: Path, splits: Mapping[str, Iterable[Row]], arguments: argparse.Namespace) -> None:
    """Write the splits, and run the recipe on them. With --tune, the split `validation` stands in for `test`."""
    out, changes = arguments.out, []
    for name, rows in splits.items():
        write_lines(out / f"{name}.jsonl", map(json_line, rows))
        if name != ("test" if arguments.tune else "validation"):
            changes.append(f"files.{name.replace('validation', 'test')}={out / name}.jsonl")
    changes += ["each.seed=1", *arguments.set] if arguments.tune else arguments.set
    options = {"recipe": str(recipe), "out": out, "ranks": arguments.ranks, "set": changes}
    for lr in arguments.tune or ():
        pipeline.run(RunOptions.model_validate(options | {"set": [*changes, f"tuned.lr={lr}"]}))
        shutil.copy(out / "table.md", out / f"validation-{lr}.md")
    if not arguments.tune:
        pipeline.run(RunOptions.model_validate(options))
