"""Small random checkpoints with real tokenizers and chat templates, built offline."""

import copy
import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ROOT = Path(__file__).parents[2]
DEMO = {split: ROOT / f"cplcore/recipes/shipped/demo.{split}.jsonl" for split in ("sft", "preference", "test")}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a clone without Git LFS has in place of a large file.
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456789\n"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
GEMMA_TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
LLAMA_31_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA_31_ROPE, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
    "qwen2": {},
    # As in Qwen3-4B, the head size is not hidden / heads, and the head is tied.
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 1e6},
    "mistral": {"sliding_window": 2048},
}
# Windows are shorter than any prompt, and caps are low enough to bend most scores.
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 11, "sliding_window": 7}
_COHERE = {"logit_scale": 0.6, "layer_norm_eps": 1e-3, "rope_theta": 5e4}
NEWER_FAMILIES = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "cohere": _COHERE,
    "cohere2": _COHERE | {"sliding_window": 7, "sliding_window_pattern": 2},
    "hunyuan_v1_dense": {"head_dim": 16, "rope_scaling": {"type": "dynamic", "alpha": 50.0, "factor": 1.0}},
}
# The multimodal "gemma3" has the text model "gemma3_text".
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}


@cache
def _trained_bpe():
    """Return the JSON of a byte-level BPE tokenizer for the demo's texts."""
    from cplcore.prompts.prompter import WORDINGS

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [text for line in DEMO["sft"].read_text().splitlines() for text in json.loads(line).values()]
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(
        texts + [WORDINGS["paper"].sent, WORDINGS["paper"].ctx, "\n", "English French German"] * 5, trainer
    )
    return core.to_str()


def tiny_tokenizer(family):
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(_trained_bpe())
    if family in ("llama", "mistral"):
        # As in Llama 3: both the tokenizer and the template add BOS, and eos_token does not end a turn.
        bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
        core.add_special_tokens([bos, eos, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "</s>"])
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
        named, template = {"bos_token": bos, "eos_token": eos, "pad_token": eos}, HEADERS
    elif family.startswith("gemma"):
        core.add_special_tokens(["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"])
        core.add_tokens(["\n", "\n\n"])
        named, template = {"bos_token": "<bos>", "eos_token": "<eos>"}, GEMMA_TURNS
    else:
        core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "</s>"])
        core.add_tokens(["<think>", "</think>"] if family == "qwen3" else [])
        named = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
        template = THINKING if family == "qwen3" else CHATML
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, model_input_names=inputs, **named)


def make_terse(folder):
    """Give a model many stop tokens. A random one hardly ever stops, and an answer that is cut off is never chosen."""
    stops = list(range(0, json.loads((folder / "config.json").read_text())["vocab_size"], 6))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return folder


def write_tiny_model(folder, family, seed=0, spare_rows=0, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer(family)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    family_config = (FAMILIES | NEWER_FAMILIES)["gemma3_text" if family == "gemma3" else family]
    shape = copy.deepcopy(SHAPE | family_config | {"vocab_size": len(tokenizer) + spare_rows} | changes | ids)
    if family == "gemma3":
        shape = {"text_config": shape, "vision_config": dict(VISION), "mm_tokens_per_image": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        # Large enough that a wrong position, mask, bias or norm weight shows in the result.
        weight.data.normal_(1.0 if "norm" in name and "gemma" not in family else 0.0, 0.2, generator=generator)
    model.save_pretrained(folder, max_shard_size="60KB" if family == "llama" else "1GB")
    tokenizer.save_pretrained(folder)
    return folder


def edited_copy(base, folder, change=lambda tensors: {}, **config):
    """Copy a checkpoint into one weights file, with the tensors that `change` returns and the keys of `config`."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    tensors = {key: value for path in base.glob("*.safetensors") for key, value in load_file(path).items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors | change(tensors), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | config))
    return folder


def overwrite_tensors(path, change):
    """Write `change(key, tensor)` over each tensor of a file, in place, as `cp` does."""
    tensors = {key: change(key, tensor.clone()) for key, tensor in load_file(path).items()}
    path.write_bytes(save(tensors, {"format": "pt"}))
