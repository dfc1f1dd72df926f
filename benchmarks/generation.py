"""Time sampling and greedy decoding beside transformers' `generate`, and vLLM where it is installed.

Every system is forced to write as many tokens as the sentence's reference has.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch.nn.utils.rnn import pad_sequence

from benchmarks import harness, models
from benchmarks.training.workload import built_in
from cplcore.decoding.engine import Engine, Request
from cplcore.decoding.generator import LENGTH_ALLOWANCE, default_cache_bytes
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.model.backends import planned_kernels
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.packing import Completion
from cplcore.preference.records import CandidateSet
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.text import read_records

TEMPERATURE = 0.7
Run = Callable[[], int]  # returns the number of tokens written


def workload(arguments: argparse.Namespace, vocabulary: int) -> list[Completion]:
    """Both prompts of evenly spaced sentences, each with its reference."""
    if not arguments.candidates:
        groups = built_in(2 * arguments.sentences + 20, vocabulary)
        by_prompt = [list({c.prompt.tobytes(): c for c in group.completions}.values()) for group in groups]
        return [completion for both in by_prompt if len(both) == 2 for completion in both][: 2 * arguments.sentences]
    tokenizer = ChatTokenizer(local_folder(arguments.tokenizer or arguments.model, SMALL_FILES))
    rows = list(read_records(arguments.candidates, CandidateSet))
    rows = [rows[int((number + 0.5) * len(rows) / arguments.sentences)] for number in range(arguments.sentences)]
    prompts, references = zip(*((prompt, row.ref) for row in rows for prompt in row.prompts.values()), strict=True)
    return list(map(Completion, tokenizer.encode_prompts(prompts), tokenizer.encode_answers(references)))


class _ForcedRequest(Request):
    @property
    def positions(self) -> int:
        """The room of a real request, whose length is not known ahead. A source is about 0.6 of its reference."""
        return len(self.prompt) + len(self.seeds) * round(3 * 0.6 * self.limit + LENGTH_ALLOWANCE)


def ours(engine: Engine, work: list[Completion], samples: int) -> int:
    seeds: list[int | None] = [*range(samples)] or [None]
    requests = [_ForcedRequest(prompt, len(reference), seeds) for prompt, reference in work]
    return sum(len(output.tokens) for _, outputs in engine.generate(requests) for output in outputs)


def with_transformers(model: Any, work: list[Completion], samples: int, batch_size: int) -> int:
    """Prompts are sorted by length, to spare it padding. A batch lasts as long as its longest output."""
    work, written = sorted(work, key=lambda completion: len(completion.prompt)), 0
    how = (
        {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": samples} if samples else {}
    )
    for start in range(0, len(work), batch_size):
        prompts, references = zip(*work[start : start + batch_size], strict=True)
        rows = [torch.tensor(prompt, device=model.device).long() for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        longest = max(map(len, references))
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=longest, **how)
        assert output.shape[1] == ids.shape[1] + longest
        written += sum(map(len, references)) * max(1, samples)
    return written


def with_vllm(server: Any, work: list[Completion], samples: int) -> int:
    from vllm import SamplingParams

    server.reset_prefix_cache()  # or a repeat would find its prompts already read
    how = {"n": max(1, samples), "temperature": TEMPERATURE if samples else 0, "ignore_eos": True, "detokenize": False}
    settings = [SamplingParams(max_tokens=len(reference), **how) for _, reference in work]
    results = server.generate([{"prompt_token_ids": prompt.tolist()} for prompt, _ in work], settings, use_tqdm=False)
    return sum(len(output.token_ids) for result in results for output in result.outputs)


def start_vllm(raw_config: dict[str, Any], dtype: torch.dtype) -> Any:
    from transformers import AutoConfig
    from vllm import LLM

    family = {"qwen3": "Qwen3", "qwen2": "Qwen2", "llama": "Llama", "mistral": "Mistral"}[raw_config["model_type"]]
    folder = tempfile.mkdtemp()
    config = AutoConfig.for_model(**raw_config)
    config.architectures = [f"{family}ForCausalLM"]
    config.save_pretrained(folder)
    # Half the card, and our cache then fits itself into what is left.
    return LLM(folder, load_format="dummy", skip_tokenizer_init=True, dtype=dtype, gpu_memory_utilization=0.45)


def _timed(device: torch.device, run: Callable[[int], int], size: int) -> float:
    return harness.seconds(partial(run, size), device)


def main() -> None:
    device = harness.default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=models.default_model(device), help=f"one of {', '.join(models.SHAPES)}, or a checkpoint")
    add("--candidates", type=Path, help="a candidates file, for its prompts and references (default: built-in lengths)")
    add("--tokenizer", help="the checkpoint whose tokenizer reads --candidates (default: --model)")
    add("--sentences", type=int, default=256 if device.type == "cuda" else 8)
    add("--samples", type=int, nargs="+", default=[8, 0], help="samples a prompt in each measurement; 0 is greedy")
    add("--peer-batch-sizes", type=int, nargs="*", default=[1, 2, 4, 8, 16, 32, 64, 128, 256], help="prompts a call")
    add("--repeats", type=int, default=2, help="besides the search for transformers' best batch size; 0 reuses that")
    add("--out", type=Path, default="runs/benchmarks/generation.json")
    arguments = parser.parse_args()

    model, raw_config = models.build_model(arguments.model, device, pick_dtype("auto", device))
    model.kernels = planned_kernels("auto", device, compiled=False)
    work = workload(arguments, model.config.vocab_size)
    server = start_vllm(raw_config, model.head.dtype) if find_spec("vllm") else None
    sampler = Sampler(model.head, np.arange(model.config.vocab_size), Sampling(TEMPERATURE))
    engine = Engine(model, sampler, (), default_cache_bytes(device))
    warm_up = [
        Completion(prompt[:size], reference[: size // 4])
        for size, (prompt, reference) in zip((9, 17), work, strict=False)
    ]
    twin = (
        models.as_transformers(model, raw_config) if arguments.peer_batch_sizes and find_spec("transformers") else None
    )

    results, table = {}, []
    for samples in arguments.samples:
        name, outputs = f"{samples} samples" if samples else "greedy", len(work) * max(1, samples)
        ours(engine, warm_up, samples)
        runs: dict[str, Run] = {"ours": partial(ours, engine, work, samples)}
        rows: dict[str, dict[str, Any]] = {"ours": {"seconds": []}}
        if server:
            with_vllm(server, warm_up, samples)
            runs["vLLM"], rows["vLLM"] = partial(with_vllm, server, work, samples), {"seconds": []}
        if twin:
            twin.generation_config.update(eos_token_id=None, pad_token_id=0)
            with_transformers(twin, warm_up, samples, 2)
            seconds_at = partial(_timed, device, partial(with_transformers, twin, work, samples))
            tried = harness.seconds_by_batch_size(seconds_at, arguments.peer_batch_sizes)
            best = min(tried, key=tried.__getitem__)
            runs["transformers"] = partial(with_transformers, twin, work, samples, best)
            rows["transformers"] = {"batch_size": best, "seconds_by_batch_size": tried, "seconds": [tried[best]]}
        expected = sum(len(reference) for _, reference in work) * max(1, samples)
        for _ in range(arguments.repeats + 1):
            for system, run in runs.items():
                if len(rows[system]["seconds"]) <= arguments.repeats:
                    rows[system]["seconds"].append(harness.seconds(partial(_checked, run, expected), device))
        for system, row in rows.items():
            row["candidates_per_second"] = outputs / statistics.median(row["seconds"])
            row["ours_is_faster_by"] = rows["ours"]["candidates_per_second"] / row["candidates_per_second"]
            table.append([name, system, row.get("batch_size"), row["candidates_per_second"], row["ours_is_faster_by"]])
        results[name] = rows

    lengths = np.mean([(len(prompt), len(reference)) for prompt, reference in work], 0).tolist()
    about = {"model": arguments.model, "dtype": str(model.head.dtype), "prompts": len(work), "mean_lengths": lengths}
    harness.write_json(arguments.out, harness.describe_machine(device, ["transformers", "vllm"]) | about | results)
    print(
        about,
        tabulate(table, ["", "system", "batch size", "candidates/s", "ours is faster by"], floatfmt=".3g"),
        sep="\n",
    )


def _checked(run: Run, expected: int) -> None:
    if (written := run()) != expected:
        raise SystemExit(f"a system wrote {written} tokens in place of {expected}")


if __name__ == "__main__":
    main()
