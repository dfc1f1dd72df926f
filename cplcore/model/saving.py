"""Writing tensors as safetensors, a bounded share of them at a time."""

import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from cplcore.model.config import portable_config
from cplcore.model.decoder import Decoder
from cplcore.model.weights import INDEX_FILE, checkpoint_tensors
from cplcore.prompts.chat import ChatTokenizer
from cplcore.prompts.chat_template import with_our_defaults
from cplcore.prompts.vocabulary import load_vocabulary
from cplcore.runtime.devices import dtype_name
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import optional_json_object, read_json_object

SHARD_BYTES = 4 * 2**30
SAFETENSORS_METADATA = {"format": "pt"}
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json"),
)


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, SAFETENSORS_METADATA)
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}") from None
    path.chmod(usual_mode)  # safetensors ignores the umask, and would leave the file readable by its owner alone


def only_finite(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not all finite, so the weights are not saved; if they were trained, lower --lr")
        yield name, tensor


def _in_shards(tensors: Iterable[tuple[str, Tensor]], keep: bool) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu" if keep else "meta", copy=True)
        size += tensor.nbytes
    yield shard


def _portable_tokenizer_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """What transformers 5 wrote, in the words that 4 reads too."""
    portable = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):
        listed = [*(config.get("additional_special_tokens") or ()), *config["extra_special_tokens"]]
        named = portable.pop("model_specific_special_tokens", {})
        portable |= {"additional_special_tokens": listed, "extra_special_tokens": named}
    if portable.pop("backend", None) or config.get("tokenizer_class") == "TokenizersBackend":
        # This class takes tokenizer.json as it is. Llama's would look for a tokenizer.model, which 5 does not write.
        prefixed = getattr(load_vocabulary(folder, config).pre_tokenizer, "add_prefix_space", False)
        portable |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": prefixed}
        portable.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return portable


def _write_tokenizer(folder: Path, base: Path, template: str) -> None:
    for name in _TOKENIZER_FILES:
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)
    path = folder / "tokenizer_config.json"
    config = optional_json_object(path)
    if not (base / "tokenizer.json").is_file():  # transformers' own conversion needs further packages
        load_vocabulary(base, config).save(str(folder / "tokenizer.json"))
    # In both places, since older programs look only in the config.
    config["chat_template"] = with_our_defaults(template)
    (folder / "chat_template.jinja").write_text(config["chat_template"], encoding="utf-8")
    write_json(path, _portable_tokenizer_config(config, folder))


def write_model(folder: Path, model: Decoder, tokenizer: ChatTokenizer, dtype: torch.dtype, ranks: Ranks) -> None:
    """A checkpoint that transformers 4 and 5 load, with the config that lies beside the tokenizer's files.

    Every rank walks the tensors, which may gather them, and rank 0 writes. The hub library's writer wants all at once.
    """
    tensors = only_finite((name, tensor.to(dtype)) for name, tensor in checkpoint_tensors(model))
    base, file_of = tokenizer.folder, dict[str, str]()
    for number, shard in enumerate(_in_shards(tensors, keep=ranks.is_main), 1):
        name = f"model-{number:05d}.safetensors"
        ranks.on_main(partial(save_tensors, folder / name, shard))
        file_of |= dict.fromkeys(shard, name)

    def write_small_files() -> None:
        if len(shards := set(file_of.values())) == 1:
            (folder / shards.pop()).rename(folder / "model.safetensors")
        else:
            size = sum((folder / name).stat().st_size for name in shards)
            write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": file_of})
        type_name = dtype_name(dtype)
        own = {"dtype": type_name, "torch_dtype": type_name, "tie_word_embeddings": model.config.tie_word_embeddings}
        write_json(folder / "config.json", portable_config(read_json_object(base / "config.json")) | own)
        # The base model's sampling settings are left behind: translation is decoded greedily.
        write_json(folder / "generation_config.json", {"eos_token_id": sorted(tokenizer.stop_ids), "do_sample": False})
        _write_tokenizer(folder, base, tokenizer.template)

    ranks.on_main(write_small_files)
