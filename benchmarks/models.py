"""Models to measure: the paper's shapes with random weights, or a real checkpoint, as ours and as transformers'."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from cplcore.model.config import DecoderConfig
from cplcore.model.decoder import Decoder
from cplcore.model.export import checkpoint_tensors
from cplcore.model.model import open_checkpoint
from cplcore.model.tensors import save_tensors
from cplcore.runtime.files import write_json

_COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
_QWEN3 = _COMMON | {"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "rope_theta": 1e6}
_LLAMA3 = _COMMON | {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 32, "rope_theta": 5e5}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288},
    "Llama-3-8B": _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14_336, "rms_norm_eps": 1e-5},
    "tiny": _QWEN3 | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
}  # fmt: skip
SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_model(device: torch.device) -> str:
    return "Qwen3-8B" if device.type == "cuda" else SMALL_REAL_MODEL


def shape_config(shape: dict[str, Any]) -> DecoderConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return DecoderConfig.read(Path(folder))


def random_model(shape: dict[str, Any], device: torch.device, dtype: torch.dtype, seed: int = 0) -> Decoder:
    torch.manual_seed(seed)
    model = Decoder.empty(shape_config(shape), dtype).to_empty(device=device)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(0, 0.02)
        else:
            weight.fill_(1)
    return model


def write_random_model(
    folder: Path,
    shape: dict[str, Any],
    seed: int = 0,
    device: torch.device | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """A checkpoint that still lacks its tokenizer."""
    write_json(folder / "config.json", shape)
    tensors = checkpoint_tensors(random_model(shape, device or torch.device("cpu"), dtype, seed))
    save_tensors(folder / "model.safetensors", {name: tensor.to("cpu", copy=True) for name, tensor in tensors})


def build_model(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, dict[str, Any]]:
    """Our decoder and its config.json. `name` is a key of SHAPES, which needs no download, or a checkpoint."""
    if name not in SHAPES:
        source = open_checkpoint(name)
        return source.new_network(device, dtype), json.loads((source.folder / "config.json").read_text())
    return random_model(SHAPES[name], device, dtype), SHAPES[name]


def as_transformers(model: Decoder, raw_config: dict[str, Any]) -> Any:
    """The same base model in transformers. It shares our weights' memory, so that both fit one card."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**raw_config)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config, dtype=model.head.dtype, attn_implementation="sdpa")
    theirs.load_state_dict(dict(checkpoint_tensors(model)) | {"lm_head.weight": model.head.detach()}, assign=True)
    theirs.model.rotary_emb = type(theirs.model.rotary_emb)(config).to(model.head.device)
    return theirs.eval()
