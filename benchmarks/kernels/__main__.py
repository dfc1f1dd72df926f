"""Compare the kernels with their peers, on the GPU if there is one. Writes JSON and a plot."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.kernels import head, passes
from benchmarks.kernels.contenders import OURS, PACKAGES

_DEFAULTS: dict[str, dict[str, Any]] = {
    "cuda": {"heads": ["Qwen3-4B", "Qwen3-8B", "Llama-3-8B"], "rows": [512, 2048, 8192, 16384], "dtype": "bfloat16"},
    "cpu": {"heads": ["SmolLM2-135M"], "rows": [512, 2048], "dtype": "float32"},
}
_PAIRS = 128


def main() -> None:
    device = harness.default_device()
    options = _parse_options(device)
    dtype = getattr(torch, options.dtype)
    result = harness.describe_machine(device, PACKAGES)
    result |= {"dtype": options.dtype, "trainable_head": options.trainable_head, "linear_logprobs": []}
    for name in options.heads:
        for rows in options.rows:
            problem = head.Problem.random(name, rows, dtype, device, options.trainable_head)
            records = head.compare(problem, options.repeats)
            result["linear_logprobs"].append({"head": name, "rows": rows, "contenders": records})
            _print_table(f"{name}, {rows:,} rows, {options.dtype}", records)
            harness.write_json(options.out, result)  # a later case may run out of memory or time

    vocab, _ = head.HEADS[options.heads[0]]
    result["gather_logprobs"] = passes.gather(min(8192, max(options.rows)), vocab, dtype, device, options.repeats)
    result["preference_loss"] = passes.preference(_PAIRS, device, options.repeats)
    harness.write_json(options.out, result)
    print(f"\ngather_logprobs: {result['gather_logprobs']}\npreference_loss: {result['preference_loss']}")
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Wrote {options.out}. With matplotlib, `python -m benchmarks.kernels.plot {options.out}` plots it.")
    else:
        from benchmarks.kernels.plot import plot

        print(f"Wrote {options.out} and {plot(options.out)}")


def _parse_options(device: torch.device) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--heads", nargs="+", choices=head.HEADS, help="the models whose head shapes to use")
    parser.add_argument("--rows", nargs="+", type=int, help="numbers of scored tokens")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="of the hidden states and head")
    parser.add_argument("--trainable-head", action="store_true", help="also compute the head's gradient")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs, of which the median counts")
    parser.add_argument("--out", type=Path, default="runs/benchmarks/kernels.json", help="the result file")
    parser.set_defaults(**_DEFAULTS[device.type])
    options = parser.parse_args()
    if min(options.repeats, *options.rows) < 1:
        parser.error("--rows and --repeats must be at least 1")
    return options


def _print_table(title: str, records: dict[str, dict[str, Any]]) -> None:
    print(f"\n{title:<38}{'ms':>10}{'/ ours':>8}{'/ floor':>9}{'extra MB':>10}{'logprob error':>15}{'grad error':>12}")
    for name, record in records.items():
        if "skipped" in record:
            print(f"{name:<38}  skipped: {record['skipped']}")
            continue
        seconds = record["seconds"]
        line = f"{name:<38}{seconds * 1e3:>10.1f}{seconds / records[OURS]['seconds']:>8.2f}"
        line += f"{seconds / records[head.FLOOR]['seconds']:>9.2f}"
        if name != head.FLOOR:
            memory = "-" if record["extra_bytes"] is None else f"{record['extra_bytes'] / 1e6:.0f}"
            line += f"{memory:>10}{record['logprob_error']:>15.1e}{record['gradient_error']:>12.1e}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
