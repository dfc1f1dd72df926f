"""The models to measure: the paper's architectures with random weights, or a real checkpoint."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from benchmarks.support.harness import CPU
from cplcore.model.backends import planned_kernels
from cplcore.model.config import DecoderConfig
from cplcore.model.decoder import Decoder
from cplcore.model.export import checkpoint_tensors
from cplcore.model.model import open_checkpoint
from cplcore.model.tensors import save_tensors
from cplcore.runtime.devices import pick_dtype
from cplcore.runtime.files import write_json

_COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
_QWEN3 = _COMMON | {"model_type": "qwen3", "vocab_size": 151_936, "num_hidden_layers": 36, "rope_theta": 1e6}
_LLAMA3 = _COMMON | {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": 32, "rope_theta": 5e5}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-4B": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288},
    "Qwen3-32B": _QWEN3 | {"hidden_size": 5120, "intermediate_size": 25_600}
    | {"num_hidden_layers": 64, "num_attention_heads": 64},
    "Llama-3-8B": _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14_336, "rms_norm_eps": 1e-5},
    "tiny": _QWEN3 | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
}  # fmt: skip
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROLS = ["<|im_start|>", "<|im_end|>"]
SMALL_REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_argument(parser: argparse.ArgumentParser) -> None:
    default = "Qwen3-8B" if torch.cuda.is_available() else SMALL_REAL_MODEL
    parser.add_argument("--model", default=default, help=f"a checkpoint, or random weights: {', '.join(SHAPES)}")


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
    folder: Path, shape: dict[str, Any], seed: int = 0, device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> None:
    """Write a checkpoint without a tokenizer."""
    write_json(folder / "config.json", shape)
    tensors = checkpoint_tensors(random_model(shape, device, dtype, seed))
    save_tensors(folder / "model.safetensors", {name: tensor.to("cpu", copy=True) for name, tensor in tensors})


def write_word_model(folder: Path, shape: dict[str, Any], device: torch.device) -> list[str]:
    """Write a random model, and return its words. Each is one token, so an output keeps its length when read again."""
    write_random_model(folder, shape, device=device, dtype=pick_dtype("auto", device))
    words = [f"w{number}" for number in range(shape["vocab_size"] - len(_CONTROLS))]
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]+|\n"), "removed", invert=True)
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"chat_template": _TEMPLATE, "eos_token": _CONTROLS[1]})
    return words


def build_model(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, dict[str, Any]]:
    """Return a decoder and its config.json. `name` is a key of `SHAPES`, which needs no download, or a checkpoint."""
    if name in SHAPES:
        return random_model(SHAPES[name], device, dtype), SHAPES[name]
    checkpoint = open_checkpoint(name)
    model = checkpoint.new_network(device, dtype)
    if not isinstance(model, Decoder):
        raise SystemExit(f"{name} is not a decoder-only model; benchmarks.encoder_decoder times encoder-decoders")
    return model, json.loads((checkpoint.folder / "config.json").read_text())


def model_to_time(name: str, device: torch.device) -> tuple[Decoder, dict[str, Any]]:
    """Build a model in the device's default dtype. Its kernels are chosen by name, so that no fallback is timed."""
    model, raw_config = build_model(name, device, pick_dtype("auto", device))
    model.kernels = planned_kernels("auto", device, compiled=False)
    return model, raw_config


def as_transformers(model: Decoder, raw_config: dict[str, Any]) -> Any:
    """Return the same base model in transformers. The two share their weights, so that both fit one GPU."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**raw_config)
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(config, dtype=model.head.dtype, attn_implementation="sdpa")
    peer.load_state_dict(dict(checkpoint_tensors(model)) | {"lm_head.weight": model.head.detach()}, assign=True)
    peer.model.rotary_emb = type(peer.model.rotary_emb)(config).to(model.head.device)
    return peer.eval()
