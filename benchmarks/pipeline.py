"""The whole pipeline at the paper's sizes on random weights, with the paper's window and the strided one.

The stages run as in `cpl run`'s workers. Random weights never end an answer and their scores mean nothing, so:
the length cap gives outputs the references' mean length, and they are then taken as whole; the filters let every pair
through, and a random draw of the paper's number is trained on. Those two edits of files are not timed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from benchmarks import harness, scoring
from benchmarks.models import SHAPES
from benchmarks.pipeline_inputs import Sizes, words_of, write_checkpoint, write_corpora
from cplcore.cli.job import LockedFolder, open_model, staying_joined
from cplcore.cli.options import VERBS, SampleOptions
from cplcore.cli.terminal import exit_status
from cplcore.decoding.tasks import LENGTH_ALLOWANCE
from cplcore.metrics.comet_checkpoint import quietly
from cplcore.preference.candidates import sample
from cplcore.recipes.worker import run_afresh
from cplcore.runtime.cache import caching
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.settings import ONLY_TO_TRANSLATE, SampleSettings

WINDOWS: dict[str, dict[str, Any]] = {"paper": {}, "strided": {"context_stride": 256, "shuffle": "runs"}}
_EVERY_PAIR = {"min_words": 0, "max_words": 10**6, "min_score": -1e6, "min_margin": 0, "max_margin": 1e6}


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _only_sample(options: SampleOptions, ranks: Ranks) -> None:
    """`cpl sample` without its selection, which would find no whole candidate."""
    with LockedFolder(options, "sample", ranks) as out:
        model, settings = open_model(options, ranks), options.given(SampleSettings)
        sample(model, options.corpora()[0], metric=options.metric, out=out, **settings)


def _take_as_whole(out: Path) -> None:
    rows = _read(out / "sampling/candidates.jsonl")
    for row in rows:
        row["candidates"] = [candidate | {"cut_off": False} for candidate in row["candidates"]]
    _write(out / "candidates.jsonl", rows)


def _draw_pairs(out: Path, count: int) -> None:
    if len(pairs := _read(out / "scoring/pairs.jsonl")) < count:
        raise UserError(f"the candidates gave only {len(pairs)} pairs of the {count} that are wanted; raise --share")
    _write(out / "pairs.jsonl", [pairs[n] for n in sorted(random.Random(0).sample(range(len(pairs)), count))])


def _work_done(out: Path) -> dict[str, float]:
    sampled = [own["text"] for row in _read(out / "candidates.jsonl") for own in row["candidates"]]
    greedy = [text for name in ("sent", "ctx") for text in (out / f"evaluation/{name}.txt").read_text().splitlines()]
    return {
        **{
            f"{name} tokens": sum(step["tokens"] for step in _read(out / name / "metrics.jsonl"))
            for name in ("SFT", "CPL")
        },
        "pairs": len(_read(out / "pairs.jsonl")),
        "tokens a sample": fmean(len(text.split()) for text in sampled),
        "tokens a translation": fmean(len(text.split()) for text in greedy),
        "distinct translations, %": 100 * len(set(greedy)) / len(greedy),
    }


def run_pipeline(inputs: Path, out: Path, common: dict[str, Any], pairs: int, ranks: Ranks) -> dict[str, Any]:
    """Each stage takes those of the `common` options that it has. The weights are read anew, as in a new run."""
    seconds, model = {}, {"model": str(inputs / "model")}
    sft, cpl = (model | {"adapter": str(out / name / "adapter")} for name in ("SFT", "CPL"))

    def stage(name: str, command: str, **own: Any) -> None:
        verb = VERBS[command]
        known = verb.options.model_fields.keys() - (ONLY_TO_TRANSLATE if command == "train" else set())
        taken = {key: value for key, value in common.items() if key in known}
        options = verb.options.checked(taken | own | {"out": out / name})
        log.info("== %s: %s", out.name, name)
        run_afresh(partial(partial(_only_sample, ranks=ranks) if name == "sampling" else verb.run, options))
        ranks.gather(None)
        seconds[name] = stopwatch.seconds()

    with caching(), redirect_stdout(sys.stderr):
        stage("SFT", "train", objective="sft", data=inputs / "sft.jsonl", **model)
        stage("sampling", "sample", data=inputs / "preference.jsonl", metric="bleu", **sft)
        ranks.on_main(partial(_take_as_whole, out))
        stage("scoring", "sample", candidates=out / "candidates.jsonl", metric="comet-mean", **_EVERY_PAIR)
        ranks.on_main(partial(_draw_pairs, out, pairs))
        stage("CPL", "train", objective="cpl", data=out / "pairs.jsonl", **sft)
        stage("evaluation", "eval", data=inputs / "test.jsonl", metrics="comet,bleu,d-comet", **cpl)
    seconds["all stages"] = {part: sum(own[part] for own in seconds.values()) for part in ("loading", "work")}
    return {"seconds": seconds, "work": ranks.on_main(partial(_work_done, out))}


def _write_inputs(folder: Path, arguments: argparse.Namespace, sizes: Sizes, ranks: Ranks) -> dict[str, Any]:
    """Returns the options that go with them."""
    shape = SHAPES[arguments.model]
    write_checkpoint(folder / "model", shape, ranks.device, pick_dtype("auto", ranks.device))
    source, reference = write_corpora(folder, sizes, words_of(shape))
    comet = scoring.build_checkpoint(folder / "comet", arguments.encoder, words_of(shape))
    ratio = (reference - LENGTH_ALLOWANCE - 0.5) / source  # the cap is rounded up, by a half on average
    return {"src_lang": "en", "tgt_lang": "de", "length_ratio": max(ratio, 1e-3), "metric_models": f"comet={comet}"}


def _print(windows: dict[str, Any]) -> None:
    first, seconds = next(iter(windows.values())), [own["seconds"] for own in windows.values()]
    header = [f"{window}\n{part}" for window in windows for part in ("loading", "work", "total")]
    rows = [
        [name, *(figure for own in seconds for figure in (*own[name].values(), sum(own[name].values())))]
        for name in first["seconds"]
    ]
    work = [[name, *(round(own["work"][name]) for own in windows.values())] for name in first["work"]]
    print(tabulate(rows, ["seconds", *header], floatfmt=".1f"), tabulate(work, ["", *windows], intfmt=","), sep="\n\n")


def _seconds_since_start() -> float:
    """Of this process, by Linux's record."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def measure(arguments: argparse.Namespace, ranks: Ranks) -> dict[str, Any]:
    with quietly():
        import_module("comet")  # so that the first window does not pay it alone
    ranks.gather(None)
    start, sizes = _seconds_since_start(), Sizes().times(arguments.share)
    with ExitStack() as held:
        folder = Path(ranks.on_main(lambda: held.enter_context(tempfile.TemporaryDirectory())))
        common = ranks.on_main(partial(_write_inputs, folder, arguments, sizes, ranks))
        common |= {"comet_dtype": arguments.comet_dtype} if arguments.comet_dtype else {}
        windows = {
            name: run_pipeline(folder, folder / name, common | WINDOWS[name], sizes.pairs, ranks)
            for name in arguments.windows
        }
    if ranks.is_main:
        _print(windows)
        print(f"\nStarting the {ranks.size} workers, once for a whole run, took {start:.1f} s more.")
    return {"ranks": ranks.size, "sizes": sizes._asdict(), "start_seconds": start, "windows": windows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=SHAPES, default="Qwen3-8B", help="the shape (%(default)s)")
    add("--encoder", choices=scoring.SHAPES, default="random-large", help="COMET's shape (%(default)s, as wmt22's)")
    add("--share", type=float, default=1.0, help="of the paper's sentences and pairs (%(default)s)")
    add("--windows", nargs="+", choices=WINDOWS, default=list(WINDOWS), help="(both)")
    add("--comet-dtype", choices=["float32", "float16", "bfloat16"], help="(default: as in the commands)")
    add("--out", type=Path, default="runs/benchmarks/pipeline.json", help="the result file (%(default)s)")
    arguments = parser.parse_args()
    if not 0 < arguments.share <= 100:
        parser.error("--share must lie above 0, and at most at 100")
    if os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE"):
        parser.error("this runs on one node, as `cpl run` does")
    with staying_joined("auto") as ranks:
        result = measure(arguments, ranks) if find_spec("comet") else scoring.NOT_MEASURED
        if ranks.is_main:
            if result is scoring.NOT_MEASURED:
                print(json.dumps(result))
            settings = {key: value for key, value in vars(arguments).items() if key != "out"}
            machine = harness.describe_machine(ranks.device, ["unbabel-comet"])
            harness.write_json(arguments.out, machine | {"settings": settings} | result)


if __name__ == "__main__":
    sys.exit(exit_status(main))
