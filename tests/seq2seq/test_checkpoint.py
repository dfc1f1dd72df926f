"""Checkpoints as they are published, and as they get damaged."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cplcore import Model, UserError
from tests.support.translators import (
    Seq2SeqOracle,
    assert_exports_an_untied_head,
    assert_logprobs_match,
    write_adapter,
    write_translator,
)


@pytest.fixture
def pickled(translator, tmp_path):
    """As NLLB is published: with every tied copy, and in PyTorch's own format."""
    folder = shutil.copytree(translator("nllb"), tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    return folder, Seq2SeqOracle(translator("nllb"), "nllb").model.state_dict()


@pytest.mark.parametrize("form", ["one file", "before PyTorch 1.6", "shards"])
def test_pickled_weights_give_the_same_model(translator, pickled, form):
    folder, tensors = pickled
    if form == "shards":
        weight_map = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
        for file in set(weight_map.values()):
            torch.save({name: tensors[name] for name in weight_map if weight_map[name] == file}, folder / file)
    else:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "one file")
    assert_logprobs_match(folder, "nllb", oracle=Seq2SeqOracle(translator("nllb"), "nllb"))
    assert Model(folder).identity == Model(translator("nllb")).identity


def test_no_code_in_a_pickled_file_runs_and_a_damaged_one_is_named(pickled):
    folder, tensors = pickled

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save(tensors, path := folder / "pytorch_model.bin")
    whole = path.read_bytes()
    damages = [lambda n=n: path.write_bytes(whole[:n]) for n in (0, 3, 500, len(whole) - 9)]
    damages += [
        lambda value=value: torch.save(value, path) for value in ({"a": MakesAFolder()}, [1], {"model": tensors})
    ]
    for damage in damages:
        damage()
        with pytest.raises(UserError, match=r"pytorch_model\.bin: it .*something other than named tensors"):
            Model(folder).training_network()
    assert not (folder / "ran").exists()


def test_a_file_may_hold_any_one_of_the_tied_tensors_but_not_two_that_differ(translator, tmp_path):
    folder, oracle = shutil.copytree(translator("mbart"), tmp_path / "a"), Seq2SeqOracle(translator("mbart"), "mbart")
    tensors = load_file(translator("mbart") / "model.safetensors")
    tensors["lm_head.weight"] = shared = tensors.pop("model.shared.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_logprobs_match(folder, "mbart", oracle=oracle)
    others = {"model.shared.weight": shared.clone(), "model.encoder.embed_tokens.weight": shared + 1}
    save_file(tensors | others, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"encoder\.embed_tokens\.weight differs"):
        Model(folder).training_network()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("t5", {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False}),
        ("mbart", {"scale_embedding": False, "activation_function": "relu"}),
    ],
)
def test_other_settings_equal_transformers(tmp_path, family, changes):
    assert_logprobs_match(write_translator(tmp_path, family, **changes), family)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"activation_function": "mish"}, "activation"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"encoder_attention_heads": 5}, "multiple of encoder_attention_heads"),
        ({"decoder_layers": 1}, "no place for the checkpoint's model.decoder.layers.1"),
        ({"decoder_start_token_id": 9999}, "decoder_start_token_id"),
        ({"d_model": None}, "config.json"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(translator, tmp_path, changes, cause):
    path = shutil.copytree(translator("nllb"), tmp_path / "a") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=cause):
        Model(path.parent).training_network()


@pytest.mark.parametrize("family", ["t5", "mbart", "nllb"])
def test_a_head_that_an_adapter_has_untied_is_exported(translator, cpl, tmp_path, family):
    assert_exports_an_untied_head(translator(family), family, cpl, tmp_path)


def test_an_adapter_with_an_embedding_for_each_side_is_used_but_not_exported(translator, cpl, tmp_path):
    adapter = write_adapter(translator("t5"), "t5", tmp_path / "adapter", ["q"], modules_to_save=["embed_tokens"])
    assert_logprobs_match(translator("t5"), "t5", adapter)
    assert "keep using it as an adapter" in cpl.fails(
        "export", model=translator("t5"), adapter=adapter, out=tmp_path / "out"
    )


@pytest.mark.parametrize("family", ["t5", "mt5", "nllb"])
def test_token_rows_that_peft_trained_reach_the_tables_that_they_reach_there(translator, tmp_path, family):
    adapter = write_adapter(
        translator(family), family, tmp_path, ["q", "q_proj"], trainable_token_indices=[*range(5, 150)]
    )
    assert_logprobs_match(translator(family), family, adapter)
