import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.helpers import assert_close

pytest.importorskip("transformers")
from examples import transformers_dpo
from tests.kernels.tiny_model import byte_tokenizer, tiny_llama


def unpadded_logprobs(model, ids, labels):
    """Each sequence alone, through transformers' sums loss."""
    sums = []
    for row, row_labels in zip(ids, labels, strict=True):
        scored = (row_labels != -100).nonzero()
        end = int(scored[-1]) + 1
        sums.append(-model(row[None, :end], labels=row_labels[None, :end]).loss * len(scored))
    return torch.stack(sums)


def test_loss_and_gradients_equal_those_without_the_kernels():
    policy, reference = tiny_llama(0), tiny_llama(1)
    batch = transformers_dpo.encode(byte_tokenizer(), transformers_dpo.PAIRS)
    chosen, rejected = (unpadded_logprobs(policy, *batch) - unpadded_logprobs(reference, *batch)).chunk(2)
    losses = transformers_dpo.dpo_loss(policy, reference, *batch), -F.logsigmoid(0.1 * (chosen - rejected)).mean()
    assert_close(*([loss.detach(), *torch.autograd.grad(loss, list(policy.parameters()))] for loss in losses), 1e-4)


def test_the_script_lowers_the_loss_from_log_2(tmp_path, monkeypatch, capsys):
    tiny_llama().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["transformers_dpo.py", str(tmp_path)])
    transformers_dpo.main()
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first == pytest.approx(math.log(2), abs=1e-4)
    assert last < first


def tiny_model(family, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 259}
    others = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **others, **settings))


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    defaults = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))


@pytest.mark.parametrize("lora", [None, {}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("cohere", {}), ("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {"logits_scaling": 4.0})],
)
@pytest.mark.filterwarnings("ignore:Model.*tie_word_embeddings")
def test_logprobs_and_gradients_equal_the_models(family, settings, lora):
    model = tiny_model(family, **settings) if lora is None else with_lora(tiny_model(family, **settings), **lora)
    batch = transformers_dpo.encode(byte_tokenizer(), transformers_dpo.PAIRS)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    both = transformers_dpo.sequence_logprobs(model, *batch), unpadded_logprobs(model, *batch)
    assert_close(*([sums.detach(), *torch.autograd.grad(sums.sum(), trained)] for sums in both), 1e-4)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_the_head_is_refused():
    batch = transformers_dpo.encode(byte_tokenizer(), transformers_dpo.PAIRS)
    with pytest.raises(ValueError, match="on the head"):
        transformers_dpo.sequence_logprobs(with_lora(tiny_llama(), target_modules=["lm_head"]), *batch)


def test_the_script_trains_an_adapter_further(tmp_path, monkeypatch, capsys):
    tiny_llama().save_pretrained(tmp_path / "base")
    with_lora(type(tiny_llama()).from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    byte_tokenizer().save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr("sys.argv", ["transformers_dpo.py", str(tmp_path / "adapter")])
    monkeypatch.setattr(transformers_dpo, "train", partial(transformers_dpo.train, lr=1e-3))
    transformers_dpo.main()
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first
