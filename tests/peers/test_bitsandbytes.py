"""--quantize nf4 has the values of bitsandbytes without nested statistics, and so its adapters load in QLoRA."""

import pytest
import torch

from cpl_kernels import nf4
from tests.support.library import assert_logprobs_match
from tests.support.oracle import Oracle
from tests.support.tiny_models import write_tiny_model
from tests.support.training import short_job

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_codes_scales_and_values_are_the_same_bits(dtype):
    from bitsandbytes import functional

    weight = torch.randn(2100, 576, generator=torch.Generator().manual_seed(0)).pow(3).to(dtype)
    weight[5] = 0
    codes, scales = nf4.quantize(weight)
    theirs, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=False)
    assert torch.equal(codes.flatten(), theirs.flatten()) and torch.equal(scales, state.absmax)
    assert torch.equal(nf4.dequantize(codes, scales, dtype, "torch"), functional.dequantize_4bit(theirs, state))


def test_an_adapter_gives_the_same_logprobs_on_transformers_4_bit_model(cpl, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    base = write_tiny_model(tmp_path / "base", "llama", hidden_size=64, intermediate_size=128)
    cpl("train", **short_job(base, tmp_path), quantize="nf4", out=tmp_path / "run")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    oracle, quantized = (
        Oracle(base),
        AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu"),
    )
    # In evaluation mode, some CPUs multiply in bfloat16.
    oracle.model = PeftModel.from_pretrained(quantized, tmp_path / "run/adapter").train()
    assert_logprobs_match(base, tmp_path / "run/adapter", oracle=oracle)
