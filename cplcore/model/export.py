"""Writing a checkpoint that transformers loads, and the export: a model with its adapter merged, and a card."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cpl_kernels import nf4
from cpl_kernels.decode import apply_softcap
from cplcore.corpus.languages import name_or_code
from cplcore.model.adapter import AdapterMetadata
from cplcore.model.checkpoint import INDEX_FILE, WEIGHTS_FILE
from cplcore.model.lora import Lora, merge_lora, projections
from cplcore.model.model import Model
from cplcore.model.network import Network
from cplcore.model.packing import Completion
from cplcore.model.tensors import SHARD_BYTES, full_tensor, only_finite, save_tensors
from cplcore.prompts.prompter import as_code
from cplcore.prompts.tokens import ModelTokenizer
from cplcore.runtime.devices import dtype_name
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import write_json, write_lines
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_folder import RunFolder
from cplcore.runtime.text import read_json_object
from cplcore.settings import PromptSettings

# ---- A checkpoint ----


def write_checkpoint(
    folder: Path,
    network: Network,
    tokenizer: ModelTokenizer,
    dtype: torch.dtype,
    ranks: Ranks,
    metadata: AdapterMetadata,
) -> None:
    """Write a checkpoint that transformers 4 and 5 load, with the config that lies beside the tokenizer's files.

    Every rank walks the tensors, which may gather them, and rank 0 writes. The hub library's writer wants all at once.
    """
    tensors = only_finite((name, tensor.to(dtype)) for name, tensor in checkpoint_tensors(network))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_in_shards(tensors, keep=ranks.is_main), 1):
        name = f"model-{number:05d}.safetensors"
        ranks.on_main(partial(save_tensors, folder / name, shard))
        weight_map |= dict.fromkeys(shard, name)

    def write_small_files() -> None:
        if len(shards := set(weight_map.values())) == 1:
            (folder / shards.pop()).rename(folder / WEIGHTS_FILE)
        else:
            size = sum((folder / name).stat().st_size for name in shards)
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})
        config = network.config.exported(read_json_object(tokenizer.folder / "config.json"))
        write_json(folder / "config.json", config | dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype)))
        tokenizer.write_files(folder, metadata.direction)
        metadata.write(folder)

    ranks.on_main(write_small_files)


def checkpoint_tensors(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Yield the base weights under their checkpoint names."""
    for weight, parts in network.checkpoint_layout():
        yield from zip(parts, full_tensor(weight).split(list(parts.values())), strict=True)
    yield from ((name, full_tensor(weight)) for name, weight in network.aliases().items())


def _in_shards(tensors: Iterable[tuple[str, Tensor]], keep: bool) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors one shard at a time, on the host. Without `keep`, only their names and shapes are held."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu" if keep else "meta", copy=True)
        size += tensor.nbytes
    yield shard


# ---- An export ----

_CPU = torch.device("cpu")
_SAMPLE_PROMPT = (
    "Translate into English: Der Zug hatte Verspätung, also gingen wir zu Fuß und kamen erst nach dem Essen an."
)
_SAMPLE_ANSWER = "The train was late, so we walked and did not arrive until after dinner."


class Drift(NamedTuple):
    """What rounding the merged weights does to the adapter's update."""

    relative_error: float  # the norm of the rounding error over the norm of the update
    updates_lost: float  # the share of updated weights that round to what they would without the adapter

    def __str__(self) -> str:
        return f"an error of {self.relative_error:.1%} of the update, and {self.updates_lost:.1%} of its entries vanish"


@torch.no_grad()
def _measure_drift(network: Network, dtype: torch.dtype) -> Drift:
    squared_error = squared_update = lost = updated = 0.0
    for projection, _ in projections(network):
        if isinstance(lora := projection.lora, Lora):
            update = lora.blocks() @ lora.a
            merged, touched = projection.weight + update, update != 0
            rounded = merged.to(dtype)
            squared_error += (rounded - merged)[touched].square().sum().item()
            squared_update += update.square().sum().item()
            lost += ((rounded == projection.weight.to(dtype)) & touched).sum().item()
            updated += touched.sum().item()
    return Drift((squared_error / squared_update) ** 0.5, lost / updated) if squared_update else Drift(0.0, 0.0)


class LogitShift(NamedTuple):
    """How far an export's logits are from those of the adapter on the NF4 weights that it was trained on."""

    largest: float
    kl_divergence: float  # a token's mean, in nats

    def __str__(self) -> str:
        return f"a sample text's logits move by up to {self.largest:.2g} (KL divergence {self.kl_divergence:.2g})"


@torch.no_grad()
def _sample_logits(model: Model, network: Network) -> Tensor:
    (prompt,) = model.tokenizer.encode_prompts([_SAMPLE_PROMPT])
    (answer,) = model.tokenizer.encode_answers([_SAMPLE_ANSWER])
    logits = network.scored_hidden_states(network.pack([Completion(prompt, answer)], _CPU)) @ network.head.T
    return apply_softcap(logits, network.config.final_logit_softcapping) * network.config.logit_scale


def _logits_as_trained(model: Model) -> Tensor:
    assert model.adapter
    network = model.open_weights().new_network(_CPU, torch.float32, quantized=True)
    model.adapter.load_into(network)
    return _sample_logits(model, network)


def export_model(model: Model, out: Path, dtype: str, inputs: Mapping[Path, str] | None = None) -> None:
    """Write the export, on one rank. A command gives its `inputs`, as to `RunFolder`."""
    checkpoint, adapter = model.checkpoint, model.adapter and model.adapter.name
    sources = [Path(path) for path in (checkpoint.folder, adapter) if path]
    if out.exists() and any(path.exists() and out.samefile(path) for path in sources):
        raise UserError(f"--out {out} is the model or the adapter itself; choose another")
    checkpoint.require_config_unchanged()  # its config and tokenizer are copied
    folder = RunFolder(out, "export", Ranks("cpu"), inputs)
    names = {"model": checkpoint.name, "revision": checkpoint.revision, "adapter": adapter}
    folder.record["settings"] = names | {
        "out": str(out),
        "dtype": dtype,
        "quantize": model.recorded_settings["quantize"],
    }
    with folder.replacing_all() as new_folder:
        drift, shift = _write_merged(model, new_folder, getattr(torch, dtype))
        folder.record |= {"drift": drift and drift._asdict(), "logit_shift": shift and shift._asdict()}
    if note := _describe_base(model, shift):
        log.info("%s", note)
    if drift:
        log.warning("rounding to %s added %s; --dtype float32 keeps it whole", dtype, drift)
    log.info("the merged model is in %s", out)


def _describe_base(model: Model, shift: LogitShift | None) -> str:
    if not shift:
        return "the projections have the values that NF4 rounds them to" if model.is_quantized else ""
    base = "the NF4 values that it was trained on" if model.is_quantized else "the original weights, not the NF4 values"
    return f"the adapter is merged into {base}; {shift}"


@torch.inference_mode(False)
def _write_merged(model: Model, folder: Path, dtype: torch.dtype) -> tuple[Drift | None, LogitShift | None]:
    """Merge in a separate copy, so that `model` stays on its device and in its type."""
    drift = shift = None
    with stopwatch.loading():
        as_trained = _logits_as_trained(model) if model.adapter and model.adapter.metadata.quantize else None
        network = model.open_weights().new_network(_CPU, torch.float32)
    for projection, _ in projections(network) if model.is_quantized else ():
        projection.weight.copy_(nf4.dequantize(*nf4.quantize(projection.weight), torch.float32, "torch"))
    if model.adapter:
        model.adapter.load_into(network)
        drift = _measure_drift(network, dtype) if dtype != torch.float32 else None
        merge_lora(network)
    if not model.config.follows_instructions and network.untied_head is not None:
        network.untied_head.mul_(network.config.logit_scale)  # transformers 4 scales T5's logits only under a tie
        network.config = replace(network.config, logit_scale=1.0)  # type: ignore[type-var]
    for weight in network.parameters():
        if not weight.detach().copy_(weight.to(dtype)).isfinite().all():
            raise UserError(f"the merged weights are not all finite in {dtype_name(dtype)}")
    if as_trained is not None:
        logits = _sample_logits(model, network)
        divergence = F.kl_div(logits.log_softmax(1), as_trained.log_softmax(1), reduction="batchmean", log_target=True)
        shift = LogitShift((logits - as_trained).abs().max().item(), max(0.0, divergence.item()))
    metadata = AdapterMetadata(model.recorded_prompting, learned_context=model.learned_context)
    write_checkpoint(folder, network, model.tokenizer, dtype, Ranks("cpu"), metadata)
    write_lines(folder / "README.md", [_model_card(model, dtype_name(dtype), drift, _describe_base(model, shift))])
    return drift, shift


def _model_card(model: Model, dtype: str, drift: Drift | None, note: str) -> str:
    recorded, name = model.recorded_prompting, model.checkpoint.name
    settings = PromptSettings().with_recorded(recorded)
    direction = model.checkpoint.prompter(settings, model.tokenizer).example_direction()
    settings = settings.model_copy(update=direction.languages)
    languages = " to ".join(map(name_or_code, direction.languages.values()))
    # With a small budget the placeholders themselves would be cut.
    prompter = model.checkpoint.prompter(settings.model_copy(update={"context_tokens": 1000}), model.tokenizer)

    if recorded.get("src_lang") and recorded.get("tgt_lang"):
        title, caveat = f"{languages} translation", ""
    elif "prompts" in recorded or "prompt_file" in recorded:
        title, caveat = "A translation model", f"No one direction was recorded, so these are shown for {languages}.\n"
    else:
        title = "A translation model"
        caveat = f"The training prompts were not recorded. These are CPL's defaults, shown for {languages}.\n"
    base = Path(name).resolve().name if Path(name).is_dir() else name  # a folder's path may be private
    merged = " with a LoRA adapter merged in float32" if model.adapter else ""
    rounding = (f" Rounding added {drift}." if drift else "") + (f" Here {note}." if note else "")
    builders = "and `cplcore.build_prompt` build" if model.config.follows_instructions else "builds"
    return f"""---
library_name: {model.config.library}
pipeline_tag: translation
tags: [cpl]
---

# {title}

{as_code(base)}{merged}, saved in {dtype}.{rounding} The base model's licence applies.

## Prompts

{caveat}{prompter.usage(settings)}

`cpl translate --model` {builders} these prompts from `cpl.json`."""
