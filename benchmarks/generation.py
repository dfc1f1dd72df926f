"""How fast does CPL decode? Time sampling, greedy and beam search beside transformers, and vLLM if it is installed.

    python -m benchmarks.generation

Every system is forced to write as many tokens as the sentence's reference has.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.support import harness, models, workload
from cplcore.decoding.beams import BeamEngine
from cplcore.decoding.engine import Engine
from cplcore.decoding.generator import LENGTH_ALLOWANCE, default_cache_bytes
from cplcore.decoding.sampler import Sampler, Sampling
from cplcore.decoding.scheduler import Request
from cplcore.model.network import Network
from cplcore.model.packing import Completion
from cplcore.preference.records import CandidateSet
from cplcore.runtime.text import read_records

TEMPERATURE = 0.7
Outputs = list[list[list[int]]]  # each prompt's, as tokens


def evenly_spaced(items: list[Any], count: int) -> list[Any]:
    return [items[int((number + 0.5) * len(items) / count)] for number in range(count)]


def load_prompts(arguments: argparse.Namespace, vocab_size: int) -> list[Completion]:
    """Return the sent and ctx prompts of `--sentences` sentences, each with its reference as the answer."""
    if not arguments.candidates:
        groups = workload.built_in(2 * arguments.sentences + 20, vocab_size)
        by_prompt = [list({c.prompt.tobytes(): c for c in group.completions}.values()) for group in groups]
        return [completion for both in by_prompt if len(both) == 2 for completion in both][: 2 * arguments.sentences]
    tokenizer = workload.load_tokenizer(arguments.tokenizer or arguments.model)
    rows = evenly_spaced(list(read_records(arguments.candidates, CandidateSet)), arguments.sentences)
    prompts, references = zip(*((prompt, row.ref) for row in rows for prompt in row.prompts.values()), strict=True)
    return list(map(Completion, tokenizer.encode_prompts(prompts), tokenizer.encode_answers(references)))


def _exit_on_fallback(_: str, message: str) -> None:
    raise SystemExit(message)


def engine_for(model: Network, cache_bytes: int, engine_class: type[Engine] = Engine) -> Engine:
    """Return an engine that has no stop token, and exits where it would fall back to a slower path."""
    sampler = Sampler(model.head, np.arange(model.config.vocab_size), Sampling(TEMPERATURE), model.config.logit_scale)
    return engine_class(model, sampler, (), cache_bytes, _exit_on_fallback)


def with_ours(model: Network, work: list[Completion], samples: int, beams: int = 1) -> Outputs:
    seeds: list[int | None] = [*range(samples)] or [None] * beams
    requests = [Request(prompt, len(reference), seeds) for prompt, reference in work]
    # A real request reserves KV slots up to its cap, so the cache shrinks to match. A source is 0.6 of its reference.
    real = [request._replace(limit=round(3 * 0.6 * request.limit + LENGTH_ALLOWANCE)) for request in requests]
    share = sum(request.slots_needed(1) for request in requests) / sum(request.slots_needed(1) for request in real)
    cache_bytes = int(share * default_cache_bytes(model.head.device))
    outputs = dict(engine_for(model, cache_bytes, BeamEngine if beams > 1 else Engine).generate(requests))
    return [[output.tokens for output in outputs[number]] for number in range(len(work))]


def sampling_options(samples: int) -> dict[str, Any]:
    """Return the options with which transformers' `generate` samples as we do."""
    return {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": samples}


def _is_at_end(ends: Tensor, candidates: Tensor, *_: Any, **__: Any) -> Tensor:
    return (candidates.shape[1] >= ends).repeat_interleave(len(candidates) // len(ends))


def with_transformers(model: Any, work: list[Completion], samples: int, beams: int, batch_size: int) -> Outputs:
    """Generate in padded batches. Each lasts as long as its longest output."""
    outputs: Outputs = []
    options = sampling_options(samples) if samples else {}
    for start in range(0, len(work), batch_size):
        prompts, references = zip(*work[start : start + batch_size], strict=True)
        rows = [torch.tensor(prompt, device=model.device).long() for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        longest = max(map(len, references))
        if beams > 1:  # stop each at its length: the best beam of a longer search may begin differently
            ends = ids.new_tensor([ids.shape[1] + len(reference) for reference in references])
            options = {"num_beams": beams, "stopping_criteria": [partial(_is_at_end, ends)]}
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=longest, **options)
        by_prompt = output[:, ids.shape[1] :].unflatten(0, (len(rows), -1))
        outputs += [tokens[:, : len(ref)].tolist() for tokens, ref in zip(by_prompt, references, strict=True)]
    return outputs


def with_vllm(server: Any, work: list[Completion], samples: int) -> Outputs:
    from vllm import SamplingParams

    server.reset_prefix_cache()  # or a repeat would find its prompts already read
    options = {"n": max(1, samples), "temperature": TEMPERATURE if samples else 0, "ignore_eos": True}
    settings = [SamplingParams(max_tokens=len(reference), detokenize=False, **options) for _, reference in work]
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
    # vLLM takes half the GPU, and our cache fits itself into what is left.
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": True}
    return LLM(folder, dtype=dtype, gpu_memory_utilization=0.45, **options)


def measure(
    model: Network,
    peer: Any,
    vllm: Any,
    work: list[Completion],
    samples: int,
    beams: int,
    arguments: argparse.Namespace,
) -> dict[str, dict[str, Any]]:
    """Time each system in turns, `--repeats` + 1 times. `peer` is transformers' model; it and `vllm` may be None."""
    outputs: dict[str, Outputs] = {}
    lengths = [[len(reference)] * max(1, samples) for _, reference in work]

    def timed(system: str, run: Callable[[], Outputs]) -> float:
        seconds = harness.seconds(lambda: outputs.update({system: run()}), model.head.device)
        if [list(map(len, sequences)) for sequences in outputs[system]] != lengths:
            raise SystemExit(f"{system} did not write its references' lengths")
        return seconds

    warm_up = [Completion(prompt[:n], ref[: n // 4]) for n, (prompt, ref) in zip((9, 17), work, strict=False)]
    with_ours(model, warm_up, samples, beams)
    runs = {"ours": partial(with_ours, model, work, samples, beams)}
    rows: dict[str, dict[str, Any]] = {"ours": {"seconds": []}}
    if vllm and beams == 1:
        with_vllm(vllm, warm_up, samples)
        runs["vLLM"], rows["vLLM"] = partial(with_vllm, vllm, work, samples), {"seconds": []}
    if peer:
        with_transformers(peer, warm_up, samples, beams, 2)
        run_at = partial(with_transformers, peer, work, samples, beams)
        search = harness.search_batch_size(
            lambda size: timed("transformers", partial(run_at, size)), arguments.peer_batch_sizes
        )
        runs["transformers"] = partial(run_at, search["batch_size"])
        # The search's best run counts as its first.
        rows["transformers"] = search | {"seconds": [min(search["seconds_by_batch_size"].values())]}
    for _ in range(arguments.repeats + 1):
        for system, run in runs.items():
            if len(rows[system]["seconds"]) <= arguments.repeats:
                rows[system]["seconds"].append(timed(system, run))

    for row in rows.values():
        row["candidates_per_second"] = len(work) * max(1, samples) / median(row["seconds"])
        row["ours_is_faster_by"] = rows["ours"]["candidates_per_second"] / row["candidates_per_second"]
    if peer and not samples:  # in 16 bits, rounding makes a few differ. vLLM has other random weights
        equal = sum(a == b for a, b in zip(outputs["ours"], outputs["transformers"], strict=True))
        rows["transformers"]["outputs_equal_to_ours"] = equal
    return rows


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/generation.json")
    models.add_argument(parser)
    add = parser.add_argument
    add("--candidates", type=Path, help="a candidates file, for its prompts and references (default: built-in lengths)")
    add("--tokenizer", help="the checkpoint whose tokenizer reads --candidates (default: --model)")
    add("--sentences", type=int, default=256 if device.type == "cuda" else 8)
    add("--samples", type=int, nargs="*", default=[8, 0], help="samples a prompt in each measurement; 0 is greedy")
    add("--beams", type=int, nargs="*", default=[], help="beams in each further measurement")
    add("--peer-batch-sizes", type=int, nargs="*", default=[1, 2, 4, 8, 16, 32, 64, 128, 256], help="prompts a call")
    add("--repeats", type=int, default=2, help="besides the search for transformers' best batch size; 0 reuses that")
    arguments = parser.parse_args()

    model, raw_config = models.model_to_time(arguments.model, device)
    work = load_prompts(arguments, model.config.vocab_size)
    work.sort(key=lambda completion: len(completion.prompt))  # to spare transformers padding
    vllm = start_vllm(raw_config, model.head.dtype) if find_spec("vllm") else None
    peer = None
    if arguments.peer_batch_sizes and find_spec("transformers"):
        peer = models.as_transformers(model, raw_config)
        peer.generation_config.update(eos_token_id=None, pad_token_id=0)

    modes = {f"{samples} samples" if samples else "greedy": (samples, 1) for samples in arguments.samples}
    modes |= {f"{beams} beams" if beams > 1 else "greedy": (0, beams) for beams in arguments.beams}
    results, table = {}, []
    for name, (samples, beams) in modes.items():
        results[name] = measure(model, peer, vllm, work, samples, beams, arguments)
        for system, row in results[name].items():
            table.append([name, system, row.get("batch_size"), row["candidates_per_second"], row["ours_is_faster_by"]])
            if "outputs_equal_to_ours" in row:
                print(f"{name}: {row['outputs_equal_to_ours']} of {len(work)} outputs equal those of {system}")

    lengths = np.mean([(len(prompt), len(reference)) for prompt, reference in work], 0).tolist()
    about = {"model": arguments.model, "dtype": str(model.head.dtype), "prompts": len(work), "mean_lengths": lengths}
    harness.write_result(arguments.out, harness.describe_machine(device, ["transformers", "vllm"]) | about | results)
    print(about)
    print(tabulate(table, ["", "system", "batch size", "candidates/s", "ours is faster by"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
