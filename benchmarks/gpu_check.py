"""Does CPL work on this GPU? Run the GPU tests and short benchmarks, smallest first and offline, into one result file.

make gpu-check
make gpu-check PARTS="first-use time-training"
"""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.support import harness
from cplcore.runtime.devices import pick_device
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json

ROOT = Path(__file__).resolve().parent.parent
# If `make peers` has made this environment, the benchmarks run in it, except those that need COMET.
PEERS = ROOT / ".venv-peers/bin/python"
_OUTPUT_CHARACTERS = 20_000
_MARK = "CPL_GPU_CHECK_PART"  # an environment variable that marks all processes of one part


class Part(NamedTuple):
    """The arguments to Python that run one part. A benchmark also gets `--out FILE`, where it writes its JSON."""

    command: str
    rehearsal: str  # the same for a CPU, with tiny shapes
    is_benchmark: bool = False


def _tests(selection: str, workers: int = 0) -> Part:
    """Return a part that runs GPU tests, which all skip on a CPU. `workers` share the kernels' compilation."""
    command = f"-m pytest -m gpu -v --tb=short --continue-on-collection-errors {selection}"
    if workers and find_spec("xdist"):
        return Part(f"{command} --numprocesses {workers}", command)
    return Part(command, command)


def _benchmark(module: str, arguments: str, tiny: str, every_gpu: bool = False) -> Part:
    command, rehearsal = f"-m benchmarks.{module} {arguments}", f"-m benchmarks.{module} {tiny}"
    if every_gpu:
        torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node"
        command, rehearsal = f"{torchrun}=gpu {command}", f"{torchrun}=2 {rehearsal}"
    return Part(command, rehearsal, is_benchmark=True)


_TINY_STEP = "--model tiny --batch-size 4 --repeats 1"
PARTS = {
    "first-use": _tests("tests/model/test_backends.py"),
    "layers": _tests("tests/kernels/layers", workers=6),
    "attention": _tests("tests/kernels/attention", workers=6),
    "head": _tests("tests/kernels --ignore tests/kernels/layers --ignore tests/kernels/attention", 4),
    "training": _tests("tests/test_method.py tests/training"),
    "families": _tests("tests/model --ignore tests/model/test_backends.py", workers=6),
    "encoder-decoders": _tests("tests/seq2seq", workers=6),
    "decoding": _tests("tests/decoding tests/metrics"),
    "pipeline": _tests("tests/recipes/test_backends.py"),
    "time-attention": _benchmark("attention", "", _TINY_STEP),
    "time-head": _benchmark("kernels", "--heads Qwen3-8B --rows 8192", "--heads tiny --rows 8 --repeats 1"),
    "time-training": _benchmark(
        "training", "--peer-batch-sizes 1 2 4 --repeats 2 --profile", f"{_TINY_STEP} --peer-batch-sizes 2 --profile"
    ),
    "time-ranks": _benchmark("training", "--peer-batch-sizes", _TINY_STEP, every_gpu=True),
    "time-grpo": _benchmark(
        "training.grpo", "--batch-size 4 --repeats 2", "--model tiny --batch-size 1 --peer-batch-sizes 8 --repeats 1"
    ),
    "time-shared-prompts": _benchmark(
        "shared_prompts", "--batch-size 8 --repeats 2", "--model tiny --batch-size 2 --peer-batch-sizes 2 --repeats 1"
    ),
    "time-generation": _benchmark(
        "generation",
        "--model Qwen3-4B --sentences 32 --beams 4 --peer-batch-sizes 16 64 --repeats 0",
        "--model tiny --sentences 2 --beams 2 --peer-batch-sizes 2 --repeats 1",
    ),
    "time-encoder-decoder": _benchmark(
        "encoder_decoder", "--model random-t5-small --repeats 2", f"{_TINY_STEP} --sentences 2 --peer-batch-sizes 2"
    ),
    "time-scoring": _benchmark(
        "scoring", "--encoder random-large --sentences 48", "--encoder random-small --sentences 1 --repeats 1"
    ),
    "time-pipeline": _benchmark(
        "pipeline", "--model Qwen3-4B --share 0.03", "--model tiny --encoder random-small --share 0.002", every_gpu=True
    ),
}


def _kill_marked(mark: str) -> None:
    """Kill the processes that carry `mark`. torchrun's workers would keep the GPU, and leave our process group."""
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in path.read_bytes():
                os.kill(int(path.parent.name), signal.SIGKILL)


def run_python(arguments: list[str], seconds: float, python: str = sys.executable) -> dict[str, Any]:
    """Run Python in the checkout. `exit_code` is None if it was stopped for taking longer than `seconds`."""
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("TRITON_INTERPRET", None)  # the interpreter would pass in place of the GPU
    environment[_MARK] = secrets.token_hex(8)
    start, exit_code = time.monotonic(), None
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([python, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_code = process.wait(seconds)
        finally:
            process.kill()
            process.wait()
            _kill_marked(environment[_MARK])
        log.seek(0)
        output = log.read()[-_OUTPUT_CHARACTERS:]
    return {"exit_code": exit_code, "seconds": time.monotonic() - start, "output": output}


def run_part(part: Part, seconds: float, rehearse: bool, result: Path) -> dict[str, Any]:
    command = part.rehearsal if rehearse else part.command
    if not part.is_benchmark:
        return {"command": command} | run_python(shlex.split(command), seconds)
    needs_comet = "benchmarks.scoring" in command or "benchmarks.pipeline" in command
    python = str(PEERS) if PEERS.exists() and not needs_comet else sys.executable
    result.parent.mkdir(parents=True, exist_ok=True)
    result.unlink(missing_ok=True)
    record = {"command": command} | run_python([*shlex.split(command), "--out", str(result)], seconds, python)
    return record | {"result": json.loads(result.read_bytes()) if record["exit_code"] == 0 else None}


def run_parts(parts: Mapping[str, Part], seconds: float, device: torch.device, out: Path) -> bool:
    """Run all `parts`, even if some fail. As each ends, add its record to those that `out` already holds."""
    machine, rehearse = harness.describe_machine(device), device.type != "cuda"
    records = json.loads(out.read_bytes()).get("parts", {}) if out.exists() else {}
    for name, part in parts.items():
        print(f"== {name}", flush=True)
        record = run_part(part, seconds, rehearse, out.absolute().with_suffix("") / f"{name}.json")
        verdict = {0: "rehearsed" if rehearse else "passed", None: "OUT OF TIME"}.get(record["exit_code"], "FAILED")
        records[name] = {"verdict": verdict} | machine | record
        write_json(out, {"parts": records})
        is_worth_reading = part.is_benchmark or record["exit_code"] != 0
        shown = record["output"] if is_worth_reading else record["output"].rstrip().rpartition("\n")[2] + "\n"
        print(f"{shown}== {name}: {verdict} in {record['seconds']:.0f} s\n", flush=True)
    print(*(f"{name}: {records.get(name, {}).get('verdict', 'not run')}" for name in PARTS | dict(parts)), sep="\n")
    return all(records[name]["exit_code"] == 0 for name in parts)


def main() -> None:
    parser = harness.make_parser(__doc__, "runs/gpu-check.json")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--seconds", type=float, default=540, help="the time limit of each part (%(default)s)")
    add("--rehearse", action="store_true", help="on a machine without a GPU: run the benchmarks at tiny sizes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no part is named {unknown[0]}; choose from {', '.join(PARTS)}")
    try:
        device = pick_device("auto" if arguments.rehearse else "cuda")
    except UserError as error:
        sys.exit(f"error: {error}")
    chosen = {name: part for name, part in PARTS.items() if name in (arguments.parts or PARTS)}
    passed = run_parts(chosen, arguments.seconds, device, arguments.out)
    print(f"Wrote {arguments.out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
