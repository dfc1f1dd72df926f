"""Checkpoints as transformers 5 writes them go in, and it loads what comes out."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cplcore.prompts.chat import ChatTokenizer
from tests.support.commands import ROOT, finish, start
from tests.support.library import assert_logprobs_match
from tests.support.new_tokens import assert_others_load_a_decoders_tokens, assert_others_load_a_translators_tokens
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import DEMO, FAMILIES, NEWER_FAMILIES
from tests.support.translators import IN_TRANSFORMERS, assert_exports_an_untied_head

pytestmark = pytest.mark.peers
WITH_TRANSFORMERS_4 = Path(sys.prefix).with_name(".venv") / "bin/python"


@pytest.mark.parametrize("family", [*FAMILIES, *NEWER_FAMILIES, "gemma3"])
def test_round_trip(tiny, cpl, tmp_path, family):
    assert "rope_parameters" in (tiny(family) / "config.json").read_text()
    adapter, out = write_peft_adapter(tiny(family), tmp_path / "adapter"), tmp_path / "out"
    assert_logprobs_match(tiny(family), str(adapter))
    cpl("export", model=tiny(family), adapter=adapter, out=out)
    merged, tokens = Oracle(out, dtype="auto"), torch.arange(5, 45)[None]
    expected = Oracle(tiny(family), adapter).model(tokens).logits
    torch.testing.assert_close(merged.model(tokens).logits, expected, atol=1e-4, rtol=0)
    text = merged.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert text == merged.tokenizer.decode(ChatTokenizer(tiny(family)).encode_prompts(["Hi"])[0].tolist())


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Encoder-decoders as transformers 4 writes them. Making their tokenizers takes protobuf, which only it has."""
    folder = tmp_path_factory.mktemp("published")
    script = "import pathlib, sys; from tests.support.translators import write_translator\n"
    script += "for name in sys.argv[2:]: write_translator(pathlib.Path(sys.argv[1], name), name)"
    subprocess.run([WITH_TRANSFORMERS_4, "-c", script, folder, *IN_TRANSFORMERS], check=True, cwd=ROOT)
    return folder


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_an_encoder_decoders_round_trip(published, cpl, tmp_path, family):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    from tests.support.translators import assert_adapter_and_export_load

    for auto_class in (AutoModelForSeq2SeqLM, AutoTokenizer):
        auto_class.from_pretrained(published / family).save_pretrained(tmp_path / "base")
    assert_adapter_and_export_load(tmp_path / "base", family, cpl, tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "llama", "gemma3", *IN_TRANSFORMERS])
def test_new_tokens_load(published, tiny, cpl, tmp_path, family):
    if family in IN_TRANSFORMERS:
        assert_others_load_a_translators_tokens(published / family, family, cpl, tmp_path)
    else:
        assert_others_load_a_decoders_tokens(tiny(family), cpl, tmp_path)


@pytest.mark.parametrize("family", ["t5", "nllb"])
def test_a_head_that_an_adapter_has_untied_is_exported(published, cpl, tmp_path, family):
    assert_exports_an_untied_head(published / family, family, cpl, tmp_path)


TEXT = "The  bank is closed.</s> 12"
IN_TRANSFORMERS_4 = f"""
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    inputs = transformers.AutoTokenizer.from_pretrained(folder)({TEXT!r}, return_tensors="pt")
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits
    torch.save([dict(inputs), logits], folder + "/seen.pt")
"""


def with_tokenizer_of_class(base, folder, name):
    import transformers

    folder = shutil.copytree(base, folder)
    model = json.loads((base / "tokenizer.json").read_text())["model"]
    vocabulary = model["vocab"] | {"▁": len(model["vocab"])}
    settings = {"vocab": vocabulary, "merges": list(map(tuple, model["merges"])), "add_prefix_space": name == "Llama"}
    getattr(transformers, f"{name}Tokenizer")(**settings, extra_special_tokens=["</s>"]).save_pretrained(folder)
    return folder


def test_transformers_4_reads_what_comes_out_as_5_reads_what_went_in(tiny, cpl, tmp_path):
    bases = {family: tiny(family) for family in (*FAMILIES, "gemma3", "cohere2", "hunyuan_v1_dense")}
    for family, name in (("llama", "Llama"), ("qwen3", "Qwen2")):
        bases[f"{name}-class"] = with_tokenizer_of_class(tiny(family), tmp_path / f"base-{name}", name)
    for name, base in bases.items():
        cpl("export", model=base, out=tmp_path / name)
    settings = {"objective": "sft", "data": DEMO["test"], "src_lang": "en", "tgt_lang": "fr", "max_steps": 1}
    finish(start("train", **settings, model=tiny("llama"), lora_rank=0, lr=1e-12, out=tmp_path / "run"))
    bases["run/model"] = tiny("llama")

    subprocess.run([WITH_TRANSFORMERS_4, "-c", IN_TRANSFORMERS_4, *(tmp_path / name for name in bases)], check=True)
    for name, base in bases.items():
        inputs, logits = torch.load(tmp_path / name / "seen.pt")
        assert inputs.keys() == {"input_ids", "attention_mask"}
        for oracle in (Oracle(base), Oracle(tmp_path / name)):
            assert inputs["input_ids"].tolist() == [oracle.tokenizer.encode(TEXT)], name
            torch.testing.assert_close(logits, oracle.model(**inputs).logits, atol=1e-4, rtol=0)
