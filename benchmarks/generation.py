"""Time sampling, greedy decoding and beam search beside transformers' `generate`, and vLLM where it is installed.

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
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import harness, models
from benchmarks.training.workload import built_in
from cplcore.decoding.beams import BeamEngine
from cplcore.decoding.engine import Engine
from cplcore.decoding.generator import default_cache_bytes
from cplcore.decoding.outputs import Request
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.decoding.tasks import LENGTH_ALLOWANCE
from cplcore.model.backends import planned_kernels
from cplcore.model.hub import SMALL_FILES, local_folder
from cplcore.model.network import Network
from cplcore.model.packing import Completion
from cplcore.preference.records import CandidateSet
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.text import read_records

TEMPERATURE = 0.7
Outputs = list[list[list[int]]]  # each prompt's, as tokens
Run = Callable[[], Outputs]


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


def _refuse(_: str, message: str) -> None:
    raise SystemExit(message)


def engine_for(model: Network, cache_bytes: int, kind: type[Engine] = Engine) -> Engine:
    """One that knows no stop token, and never falls back."""
    sampler = Sampler(model.head, np.arange(model.config.vocab_size), Sampling(TEMPERATURE), model.config.logit_scale)
    return kind(model, sampler, (), cache_bytes, _refuse)


def ours(model: Network, work: list[Completion], samples: int, beams: int = 1) -> Outputs:
    seeds: list[int | None] = [*range(samples)] or [None] * beams
    requests = [Request(prompt, len(reference), seeds) for prompt, reference in work]
    # A real request holds rows up to its cap, so our cache shrinks to match. A source is about 0.6 of its reference.
    real = [request._replace(limit=round(3 * 0.6 * request.limit + LENGTH_ALLOWANCE)) for request in requests]
    share = sum(request.rows(1) for request in requests) / sum(request.rows(1) for request in real)
    cache_bytes = int(share * default_cache_bytes(model.head.device))
    outputs = dict(engine_for(model, cache_bytes, BeamEngine if beams > 1 else Engine).generate(requests))
    return [[output.tokens for output in outputs[number]] for number in range(len(work))]


def _is_at_end(ends: Tensor, candidates: Tensor, *_: Any, **__: Any) -> Tensor:
    return (candidates.shape[1] >= ends).repeat_interleave(len(candidates) // len(ends))


def with_transformers(model: Any, work: list[Completion], samples: int, beams: int, batch_size: int) -> Outputs:
    """The prompts come sorted by length, to spare it padding. A batch lasts as long as its longest output."""
    outputs: Outputs = []
    how: dict[str, Any] = (
        {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": samples} if samples else {}
    )
    for start in range(0, len(work), batch_size):
        prompts, references = zip(*work[start : start + batch_size], strict=True)
        rows = [torch.tensor(prompt, device=model.device).long() for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        longest = max(map(len, references))
        if beams > 1:  # the best beam of a longer search would start otherwise
            ends = ids.new_tensor([ids.shape[1] + len(reference) for reference in references])
            how = {"num_beams": beams, "stopping_criteria": [partial(_is_at_end, ends)]}
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=longest, **how)
        by_prompt = output[:, ids.shape[1] :].unflatten(0, (len(rows), -1))
        outputs += [own[:, : len(reference)].tolist() for own, reference in zip(by_prompt, references, strict=True)]
    return outputs


def with_vllm(server: Any, work: list[Completion], samples: int) -> Outputs:
    from vllm import SamplingParams

    server.reset_prefix_cache()  # or a repeat would find its prompts already read
    how = {"n": max(1, samples), "temperature": TEMPERATURE if samples else 0, "ignore_eos": True, "detokenize": False}
    settings = [SamplingParams(max_tokens=len(reference), **how) for _, reference in work]
    results = server.generate([{"prompt_token_ids": prompt.tolist()} for prompt, _ in work], settings, use_tqdm=False)
    return [[list(output.token_ids) for output in result.outputs] for result in results]


def start_vllm(raw_config: dict[str, Any], dtype: torch.dtype) -> Any:
    from transformers import AutoConfig
    from vllm import LLM

    family = {"qwen3": "Qwen3", "qwen2": "Qwen2", "llama": "Llama", "mistral": "Mistral"}[raw_config["model_type"]]
    folder = tempfile.mkdtemp()
    config = AutoConfig.for_model(**raw_config)
    config.architectures = [f"{family}ForCausalLM"]
    config.save_pretrained(folder)
    # Half the card, and our cache then fits itself into what is left.
    how = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": True}
    return LLM(folder, dtype=dtype, gpu_memory_utilization=0.45, **how)


class _Timer:
    """Checks every run's lengths, and keeps each system's latest outputs."""

    def __init__(self, work: list[Completion], samples: int, device: torch.device) -> None:
        self.lengths, self.device = [[len(reference)] * max(1, samples) for _, reference in work], device
        self.outputs: dict[str, Outputs] = {}

    def __call__(self, system: str, run: Callable[..., Outputs], *arguments: int) -> float:
        seconds = harness.seconds(lambda: self.outputs.update({system: run(*arguments)}), self.device)
        if [list(map(len, own)) for own in self.outputs[system]] != self.lengths:
            raise SystemExit(f"{system} did not write its references' lengths")
        return seconds


def main() -> None:
    device = harness.default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=models.default_model(device), help=f"one of {', '.join(models.SHAPES)}, or a checkpoint")
    add("--candidates", type=Path, help="a candidates file, for its prompts and references (default: built-in lengths)")
    add("--tokenizer", help="the checkpoint whose tokenizer reads --candidates (default: --model)")
    add("--sentences", type=int, default=256 if device.type == "cuda" else 8)
    add("--samples", type=int, nargs="*", default=[8, 0], help="samples a prompt in each measurement; 0 is greedy")
    add("--beams", type=int, nargs="*", default=[], help="beams in each further measurement")
    add("--peer-batch-sizes", type=int, nargs="*", default=[1, 2, 4, 8, 16, 32, 64, 128, 256], help="prompts a call")
    add("--repeats", type=int, default=2, help="besides the search for transformers' best batch size; 0 reuses that")
    add("--out", type=Path, default="runs/benchmarks/generation.json")
    arguments = parser.parse_args()

    model, raw_config = models.build_model(arguments.model, device, pick_dtype("auto", device))
    model.kernels = planned_kernels("auto", device, compiled=False)
    work = sorted(workload(arguments, model.config.vocab_size), key=lambda completion: len(completion.prompt))
    server = start_vllm(raw_config, model.head.dtype) if find_spec("vllm") else None
    warm_up = [
        Completion(prompt[:size], reference[: size // 4])
        for size, (prompt, reference) in zip((9, 17), work, strict=False)
    ]
    twin = (
        models.as_transformers(model, raw_config) if arguments.peer_batch_sizes and find_spec("transformers") else None
    )

    results, table = {}, []
    for samples, beams in [*((count, 1) for count in arguments.samples), *((0, count) for count in arguments.beams)]:
        name = f"{samples} samples" if samples else f"{beams} beams" if beams > 1 else "greedy"
        timed, outputs = _Timer(work, samples, device), len(work) * max(1, samples)
        ours(model, warm_up, samples, beams)
        runs: dict[str, Run] = {"ours": partial(ours, model, work, samples, beams)}
        rows: dict[str, dict[str, Any]] = {"ours": {"seconds": []}}
        if server and beams == 1:
            with_vllm(server, warm_up, samples)
            runs["vLLM"], rows["vLLM"] = partial(with_vllm, server, work, samples), {"seconds": []}
        if twin:
            twin.generation_config.update(eos_token_id=None, pad_token_id=0)
            with_transformers(twin, warm_up, samples, beams, 2)
            seconds_at = partial(timed, "transformers", partial(with_transformers, twin, work, samples, beams))
            tried = harness.seconds_by_batch_size(seconds_at, arguments.peer_batch_sizes)
            best = min(tried, key=tried.__getitem__)
            runs["transformers"] = partial(with_transformers, twin, work, samples, beams, best)
            rows["transformers"] = {"batch_size": best, "seconds_by_batch_size": tried, "seconds": [tried[best]]}
        for _ in range(arguments.repeats + 1):
            for system, run in runs.items():
                if len(rows[system]["seconds"]) <= arguments.repeats:
                    rows[system]["seconds"].append(timed(system, run))
        for system, row in rows.items():
            row["candidates_per_second"] = outputs / statistics.median(row["seconds"])
            row["ours_is_faster_by"] = rows["ours"]["candidates_per_second"] / row["candidates_per_second"]
            table.append([name, system, row.get("batch_size"), row["candidates_per_second"], row["ours_is_faster_by"]])
        if twin and not samples:  # in 16 bits, rounding parts some. vLLM has other random weights
            equal = sum(a == b for a, b in zip(timed.outputs["ours"], timed.outputs["transformers"], strict=True))
            rows["transformers"]["outputs_equal_to_ours"] = equal
            print(f"{name}: {equal} of {len(work)} outputs equal those of transformers")
        results[name] = rows

    lengths = np.mean([(len(prompt), len(reference)) for prompt, reference in work], 0).tolist()
    about = {"model": arguments.model, "dtype": str(model.head.dtype), "prompts": len(work), "mean_lengths": lengths}
    harness.write_json(arguments.out, harness.describe_machine(device, ["transformers", "vllm"]) | about | results)
    print(
        about,
        tabulate(table, ["", "system", "batch size", "candidates/s", "ours is faster by"], floatfmt=".3g"),
        sep="\n",
    )


if __name__ == "__main__":
    main()
