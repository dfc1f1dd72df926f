"""How long does the whole method take? Time each stage at the paper's sizes, with its window and the strided one.

    torchrun --nproc-per-node 8 -m benchmarks.pipeline

The stages run as in `cpl run`'s workers, on random weights and texts. Such a model never ends an answer, so the length
cap gives the outputs the references' mean length, and they are then marked as complete. Its scores mean nothing, so
every pair passes the filters, and the paper's number of them is drawn at random. Those two edits are not timed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

import cplcore
from benchmarks.support import comet, harness, models, workload
from benchmarks.support.harness import read_jsonl
from cplcore.cli import commands
from cplcore.cli.options import EvalOptions, SampleOptions, TrainOptions
from cplcore.cli.terminal import exit_status
from cplcore.decoding.generator import LENGTH_ALLOWANCE
from cplcore.metrics.comet import quietly
from cplcore.recipes.workers import run_afresh
from cplcore.runtime.cache import caching
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import json_line, write_lines
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks, sharing_ranks
from cplcore.settings import ONLY_TO_TRANSLATE, ModelSettings, SampleSettings, Settings

WINDOWS: dict[str, dict[str, Any]] = {"paper": {}, "strided": {"context_stride": 256, "shuffle": "runs"}}
_EVERY_PAIR = {"min_words": 0, "max_words": 10**6, "min_score": -1e6, "min_margin": 0, "max_margin": 1e6}


class Sizes(NamedTuple):
    """The sentences of each split, and the pairs. The defaults are the paper's, from its Tables 7 and 8."""

    sft: int = 20_000
    preference: int = 5_628
    test: int = 5_967
    pairs: int = 16_506

    def times(self, share: float) -> "Sizes":
        return Sizes._make(max(2, round(size * share)) for size in self)


def write_corpora(folder: Path, sizes: Sizes, words: list[str]) -> list[float]:
    """Write random texts of the lengths of WMT22's news. Return the mean length of a source and of a reference."""
    lengths = []
    for seed, split in enumerate(("sft", "preference", "test")):
        rows = workload.random_corpus(words, getattr(sizes, split), seed)
        write_lines(folder / f"{split}.jsonl", map(json_line, rows))
        lengths += [(len(row["src"].split()), len(row["ref"].split())) for row in rows]
    return np.mean(lengths, 0).tolist()


def write_inputs(folder: Path, arguments: argparse.Namespace, sizes: Sizes, ranks: Ranks) -> dict[str, Any]:
    """Write the model, the corpora and COMET's checkpoint. Return the options that go with them."""
    words = models.write_word_model(folder / "model", models.SHAPES[arguments.model], ranks.device)
    source, reference = write_corpora(folder, sizes, words)
    checkpoint = comet.build_checkpoint(folder / "comet", arguments.encoder, words)
    ratio = max((reference - LENGTH_ALLOWANCE - 0.5) / source, 1e-3)  # the cap is rounded up, by a half on average
    return {"src_lang": "en", "tgt_lang": "de", "length_ratio": ratio, "metric_models": f"comet={checkpoint}"}


def _mark_complete(out: Path) -> None:
    rows = read_jsonl(out / "sampling/candidates.jsonl")
    for row in rows:
        row["candidates"] = [candidate | {"cut_off": False} for candidate in row["candidates"]]
    write_lines(out / "candidates.jsonl", map(json_line, rows))


def _draw_pairs(out: Path, count: int) -> None:
    pairs = read_jsonl(out / "scoring/pairs.jsonl")
    if len(pairs) < count:
        raise UserError(f"the candidates gave only {len(pairs)} pairs of the {count} that are wanted; raise --share")
    drawn = sorted(random.Random(0).sample(range(len(pairs)), count))
    write_lines(out / "pairs.jsonl", (json_line(pairs[number]) for number in drawn))


def _work_done(out: Path) -> dict[str, float]:
    sampled = [candidate["text"] for row in read_jsonl(out / "candidates.jsonl") for candidate in row["candidates"]]
    greedy = [text for name in ("sent", "ctx") for text in (out / f"evaluation/{name}.txt").read_text().splitlines()]
    return {
        "SFT tokens": sum(step["tokens"] for step in read_jsonl(out / "SFT/metrics.jsonl")),
        "CPL tokens": sum(step["tokens"] for step in read_jsonl(out / "CPL/metrics.jsonl")),
        "pairs": len(read_jsonl(out / "pairs.jsonl")),
        "tokens a sample": fmean(len(text.split()) for text in sampled),
        "tokens a translation": fmean(len(text.split()) for text in greedy),
        "distinct translations, %": 100 * len(set(greedy)) / len(greedy),
    }


def run_pipeline(inputs: Path, out: Path, common: dict[str, Any], pairs: int, ranks: Ranks) -> dict[str, Any]:
    """Run the stages, each with those of the `common` options that it has. The weights are read anew for each call."""
    seconds, base = {}, {"model": str(inputs / "model")}
    sft, cpl = (base | {"adapter": str(out / name / "adapter")} for name in ("SFT", "CPL"))

    def common_options(settings: type[Settings]) -> dict[str, Any]:
        unused = ONLY_TO_TRANSLATE if settings is TrainOptions else set()
        return {key: value for key, value in common.items() if key in settings.model_fields and key not in unused}

    def time_stage(name: str, work: Callable[[], object]) -> None:
        log.info("== %s: %s", out.name, name)
        run_afresh(work)
        ranks.gather(None)
        seconds[name] = stopwatch.seconds()

    def time_command(name: str, command: Callable[[Any], None], settings: type[Settings], **options: Any) -> None:
        time_stage(name, partial(command, settings.checked(common_options(settings) | options | {"out": out / name})))

    def sample() -> None:  # `cpl sample` would go on to select pairs, and find no complete candidate
        model = cplcore.Model(
            sft["model"], sft["adapter"], ranks=ranks, keep_loaded=False, **common_options(ModelSettings)
        )
        stopwatch.count_all_as_loading()
        options = common_options(SampleSettings)
        cplcore.sample(model, inputs / "preference.jsonl", metric="bleu", out=out / "sampling", **options)

    with caching(), redirect_stdout(sys.stderr):
        time_command("SFT", commands.train, TrainOptions, objective="sft", data=inputs / "sft.jsonl", **base)
        time_stage("sampling", sample)
        ranks.on_main(partial(_mark_complete, out))
        scoring = {"candidates": out / "candidates.jsonl", "metric": "comet-mean", **_EVERY_PAIR}
        time_command("scoring", commands.sample, SampleOptions, **scoring)
        ranks.on_main(partial(_draw_pairs, out, pairs))
        time_command("CPL", commands.train, TrainOptions, objective="cpl", data=out / "pairs.jsonl", **sft)
        evaluation = {"data": inputs / "test.jsonl", "metrics": "comet,bleu,d-comet", **cpl}
        time_command("evaluation", commands.evaluate, EvalOptions, **evaluation)
    seconds["all stages"] = {part: sum(stage[part] for stage in seconds.values()) for part in ("loading", "work")}
    return {"seconds": seconds, "work": ranks.on_main(partial(_work_done, out))}


def _print_tables(windows: dict[str, Any]) -> None:
    times: dict[str, list[float]] = {}
    counts: dict[str, list[int]] = {}
    for result in windows.values():
        for stage, seconds in result["seconds"].items():
            times.setdefault(stage, []).extend([*seconds.values(), sum(seconds.values())])
        for name, count in result["work"].items():
            counts.setdefault(name, []).append(round(count))
    headers = [f"{window}\n{part}" for window in windows for part in ("loading", "work", "total")]
    print(tabulate([[stage, *row] for stage, row in times.items()], ["seconds", *headers], floatfmt=".1f"), end="\n\n")
    print(tabulate([[name, *row] for name, row in counts.items()], ["", *windows], intfmt=","))


def _seconds_since_start() -> float:
    """Return this process's age, from Linux's record."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def measure(arguments: argparse.Namespace, ranks: Ranks) -> dict[str, Any]:
    with quietly():
        import_module("comet")  # so that the first window does not pay it alone
    ranks.gather(None)
    start, sizes = _seconds_since_start(), Sizes().times(arguments.share)
    with ExitStack() as cleanup:
        folder = Path(ranks.on_main(lambda: cleanup.enter_context(tempfile.TemporaryDirectory())))
        common = ranks.on_main(partial(write_inputs, folder, arguments, sizes, ranks))
        if arguments.comet_dtype:
            common["comet_dtype"] = arguments.comet_dtype
        windows = {
            name: run_pipeline(folder, folder / name, common | WINDOWS[name], sizes.pairs, ranks)
            for name in arguments.windows
        }
    if ranks.is_main:
        _print_tables(windows)
        print(f"\nStarting the {ranks.size} workers, once for a whole run, took {start:.1f} s more.")
    return {"ranks": ranks.size, "sizes": sizes._asdict(), "start_seconds": start, "windows": windows}


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/benchmarks/pipeline.json")
    add = parser.add_argument
    add("--model", choices=models.SHAPES, default="Qwen3-8B", help="the shape (%(default)s)")
    add("--encoder", choices=comet.ENCODER_SHAPES, default="random-large", help="COMET's (%(default)s, as wmt22's)")
    add("--share", type=float, default=1.0, help="of the paper's sentences and pairs (%(default)s)")
    add("--windows", nargs="+", choices=WINDOWS, default=list(WINDOWS), help="(both)")
    add("--comet-dtype", choices=["float32", "float16", "bfloat16"], help="(default: as in the commands)")
    arguments = parser.parse_args()
    if not 0 < arguments.share <= 100:
        parser.error("--share must lie above 0, and at most at 100")
    if os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        parser.error("this runs on one node, as `cpl run` does")
    with sharing_ranks("auto") as ranks:
        result = measure(arguments, ranks) if find_spec("comet") else comet.NOT_MEASURED
        if ranks.is_main:
            if result is comet.NOT_MEASURED:
                print(json.dumps(result))
            settings = {key: value for key, value in vars(arguments).items() if key != "out"}
            machine = harness.describe_machine(ranks.device, ["unbabel-comet"])
            harness.write_result(arguments.out, machine | {"settings": settings} | result)


if __name__ == "__main__":
    sys.exit(exit_status(main))
