"""Exports and written checkpoints, as transformers loads them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import cplcore
from cplcore.model.adapter import AdapterMetadata, copy_adapter
from cplcore.model.export import write_checkpoint
from cplcore.model.lora import LoraSpec, initialise_lora, inject_lora, lora_modules
from cplcore.prompts.chat import ChatTokenizer
from cplcore.runtime.ranks import Ranks
from tests.support.commands import shared
from tests.support.library import decoder_of
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.tiny_models import DEMO, write_tiny_model

TOKENS = torch.arange(5, 45)[None]
TURN = [{"role": "user", "content": "Hi"}]


def default_prompt(folder):
    """Return the prompt's tokens as a user of transformers gets them without passing any setting."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder).apply_chat_template(TURN, add_generation_prompt=True)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_transformers_gets_the_adapters_logits_prompt_and_stop_tokens(tiny, cpl, tmp_path, monkeypatch, family):
    if family == "llama":
        monkeypatch.setattr("cplcore.model.export.SHARD_BYTES", 50_000)
    adapter, out = write_peft_adapter(tiny(family), tmp_path / "adapter"), tmp_path / "out"
    cpl("export", model=tiny(family), adapter=adapter, out=out)
    base, adapted, merged = Oracle(tiny(family)), Oracle(tiny(family), adapter), Oracle(out, dtype="auto")
    expected = adapted.model(TOKENS).logits
    torch.testing.assert_close(merged.model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert (base.model(TOKENS).logits - expected).abs().max() > 0.1
    assert default_prompt(out) == base.prompt_ids("Hi")
    assert set(merged.model.generation_config.eos_token_id) == {base.end_of_turn, base.tokenizer.eos_token_id}
    assert (out / "model.safetensors.index.json").exists() == (family == "llama")
    assert {path.stat().st_mode for path in out.iterdir()} == {(out / "config.json").stat().st_mode}


@pytest.mark.parametrize("real_template", [False, True])
def test_qwen3_still_answers_without_thinking(tiny, peft_adapter, cpl, tmp_path, real_template):
    model = shutil.copytree(tiny(), tmp_path / "model")
    if real_template:
        shutil.copyfile(shared("models/qwen3-8b/chat_template.jinja"), model / "chat_template.jinja")
    cpl("export", model=model, adapter=peft_adapter, out=tmp_path / "out")
    decode = Oracle(model).tokenizer.decode
    assert decode(default_prompt(model)).endswith("assistant\n")
    assert decode(default_prompt(tmp_path / "out")) == decode(default_prompt(model)) + "<think>\n\n</think>\n\n"
    assert ChatTokenizer(tmp_path / "out").encode_prompts(["Hi"])[0].tolist() == default_prompt(tmp_path / "out")


def test_a_small_update_survives_in_float32_and_its_loss_in_bfloat16_is_reported(cpl, tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen2")
    base = {name: weight.bfloat16() for name, weight in load_file(model / "model.safetensors").items()}
    save_file(base, model / "model.safetensors", metadata={"format": "pt"})
    adapter = write_peft_adapter(model, tmp_path / "adapter", size=1e-3)
    lora = load_file(adapter / "adapter_model.safetensors")
    names = [name for name in base if name.endswith("_proj.weight")]
    a, b = ([lora[f"base_model.model.{name[:-6]}lora_{side}.weight"].double() for name in names] for side in "AB")
    update = torch.cat([(2 * up @ down).flatten() for down, up in zip(a, b, strict=True)])

    def exported_change(dtype):
        printed = cpl("export", model=model, adapter=adapter, out=tmp_path / dtype, dtype=dtype).err
        weights = load_file(tmp_path / dtype / "model.safetensors")
        assert {weight.dtype for weight in weights.values()} == {getattr(torch, dtype)}
        return torch.cat([(weights[name].double() - base[name].double()).flatten() for name in names]), printed

    change, printed = exported_change("float32")
    assert (change - update).norm() < 1e-4 * update.norm() and "rounding" not in printed
    change, printed = exported_change("bfloat16")
    error, lost = ((change - update).norm() / update.norm()).item(), (change == 0).double().mean().item()
    drift = json.loads((tmp_path / "bfloat16/run.json").read_text())["drift"]
    assert lost > 0.3 and drift == pytest.approx({"relative_error": error, "updates_lost": lost}, abs=1e-3)
    assert f"{drift['relative_error']:.1%}" in printed
    assert f"{drift['updates_lost']:.1%}" in (tmp_path / "bfloat16/README.md").read_text()


@pytest.mark.parametrize("chat_template", [True, False])
def test_the_settings_of_training_reach_the_card_and_later_translation(tiny, cpl, tmp_path, chat_template):
    settings = {"src_lang": "en", "tgt_lang": "fra", "prompts": "released", "context_tokens": 9}
    settings["chat_template"] = chat_template
    cpl("train", objective="sft", model=tiny(), data=DEMO["test"], out=tmp_path, max_steps=1, lr=0.01, **settings)
    adapter, out = tmp_path / "adapter", tmp_path / "merged"
    cpl("export", model=tiny(), adapter=adapter, out=out)
    card = (out / "README.md").read_text()
    assert "from English into French without any explanation. \nEnglish: \n'''{source}'''" in card
    assert "[English]:{context}\n  Given" in card and "last 9 tokens" in card and str(tiny().parent) not in card
    assert default_prompt(out) == ChatTokenizer(tiny(), chat_template).encode_prompts(["Hi"])[0].tolist()

    def translated(**options):
        cpl("translate", data=DEMO["test"], out=tmp_path / "hyp", max_new_tokens=4, **options)
        return (tmp_path / "hyp").read_text()

    with_explicit_settings = translated(model=tiny(), adapter=adapter, **settings)
    assert translated(model=tiny(), adapter=adapter) == translated(model=out) == with_explicit_settings
    assert translated(model=tiny(), adapter=adapter, chat_template=not chat_template) != with_explicit_settings


def test_an_export_replaces_only_an_earlier_export(tiny, cpl, tmp_path):
    out = tmp_path / "out"
    cpl("export", model=tiny(), out=out)
    cpl("export", model=tiny(), out=out, dtype="float16")
    assert "not recorded" in (out / "README.md").read_text()
    assert "the model or the adapter itself" in cpl.fails("export", model=out, out=out)
    (out / "notes.txt").write_text("mine")
    assert "already holds notes.txt" in cpl.fails("export", model=tiny(), out=out)
    assert (out / "notes.txt").read_text() == "mine"


def test_weights_beyond_float16_are_refused(tiny, cpl, tmp_path):
    adapter = write_peft_adapter(tiny(), tmp_path / "adapter", size=1e7)
    assert "not all finite" in cpl.fails("export", model=tiny(), adapter=adapter, dtype="float16", out=tmp_path / "x")
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_files_in_the_spelling_of_transformers_5_come_out_as_4_reads_them(tiny, cpl, tmp_path, family):
    """tests/peers does this with what the real transformers 5 writes."""
    model = shutil.copytree(tiny(family), tmp_path / "model")
    config, tokenizer = (json.loads((model / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    rope = config.pop("rope_scaling") or {"rope_type": "default"}
    config["rope_parameters"] = rope | {"rope_theta": config.pop("rope_theta")}
    tokenizer |= {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["</s>"]}
    (model / "config.json").write_text(json.dumps(config))
    (model / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    cpl("export", model=model, out=tmp_path / "out")
    base, exported = Oracle(tiny(family)), Oracle(tmp_path / "out")
    torch.testing.assert_close(exported.model(TOKENS).logits, base.model(TOKENS).logits, atol=1e-5, rtol=0)
    assert default_prompt(tmp_path / "out") == base.prompt_ids("Hi")
    assert exported.tokenizer.additional_special_tokens == ["</s>"]


@pytest.mark.parametrize("has_hashes", [True, False])
def test_edited_files_of_an_earlier_export_are_moved_aside(tiny, cpl, tmp_path, has_hashes):
    job = {"model": tiny(), "out": (out := tmp_path / "out")}
    cpl("export", **job)
    if not has_hashes:  # as earlier releases wrote it
        record = json.loads((out / "run.json").read_text())
        (out / "run.json").write_text(json.dumps({key: value for key, value in record.items() if key != "hashes"}))
    card, edits = (out / "README.md").read_text(), {"README.md": "My card", "generation_config.json": "{}"}
    for name, text in edits.items():
        (out / name).write_text(text)
    assert f"is now in {out}.old1" in cpl("export", **job).err
    assert {path.name: path.read_text() for path in (tmp_path / "out.old1").iterdir()} == edits
    assert (out / "README.md").read_text() == card
    cpl("export", **job, dtype="float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.old1"]


def test_python_exports_an_adapter_in_memory_in_full_precision(tiny, cpl, tmp_path):
    model = cplcore.Model(tiny(), src_lang="en", tgt_lang="fr", dtype="bfloat16")
    cplcore.train(model, DEMO["test"], objective="sft", max_steps=1, batch_size=2, lr=0.01, warmup=0)
    cplcore.export(model, tmp_path / "python")
    model.save(tmp_path / "adapter")
    cpl("export", model=tiny(), adapter=tmp_path / "adapter", out=tmp_path / "command")
    hashes = [json.loads((tmp_path / name / "run.json").read_text())["hashes"] for name in ("python", "command")]
    assert hashes[0] == hashes[1]
    expected = Oracle(tiny(), tmp_path / "adapter").model(TOKENS).logits
    torch.testing.assert_close(Oracle(tmp_path / "python").model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    with pytest.raises(cplcore.UserError, match="--dtype"):
        cplcore.export(model, tmp_path / "python", dtype="int8")


@pytest.mark.parametrize("whole_tokenizer", [True, False])
def test_a_template_beside_an_adapter_serves_it_and_what_is_made_from_it(
    tiny, peft_adapter, cpl, tmp_path, whole_tokenizer
):
    from transformers import AutoTokenizer

    adapter, theirs = shutil.copytree(peft_adapter, tmp_path / "adapter"), AutoTokenizer.from_pretrained(tiny())
    theirs.chat_template = "{% for m in messages %}<|im_start|>[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    theirs.chat_template += "{% if add_generation_prompt %}<|im_start|>[assistant] {% endif %}"
    if whole_tokenizer:  # in which a trainer has renamed a token
        theirs.save_pretrained(adapter)
        for path in (*adapter.glob("*token*.json"), adapter / "chat_template.jinja"):
            path.write_text(path.read_text().replace("<|im_start|>", "<|turn|>"))
        theirs = AutoTokenizer.from_pretrained(adapter)
    else:
        (adapter / "chat_template.jinja").write_text(theirs.chat_template)
    expected, model = theirs.apply_chat_template(TURN, add_generation_prompt=True), cplcore.Model(tiny(), adapter)
    assert model.tokenizer.encode_prompts(["Hi"])[0].tolist() == expected != Oracle(tiny()).prompt_ids("Hi")
    shutil.rmtree(adapter)
    cplcore.train(model, [{"prompt": "a", "completion": "b"}], objective="sft", out=tmp_path / "run")
    cpl("export", model=tiny(), adapter=tmp_path / "run/adapter", out=tmp_path / "out")
    assert default_prompt(tmp_path / "out") == expected

    model.use_adapter(shutil.copytree(peft_adapter, adapter))
    assert model.tokenizer.encode_prompts(["Hi"])[0].tolist() == Oracle(tiny()).prompt_ids("Hi")
    with pytest.raises(cplcore.UserError, match="chat template or tokens that are not this adapter's"):
        model.save(tmp_path / "run/adapter")
    before = model.identity
    Oracle(tiny()).tokenizer.save_pretrained(adapter)
    assert cplcore.Model(tiny(), adapter).identity == before, "a copy of the model's own tokenizer changes nothing"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_never_saved(tiny, tmp_path, value):
    network, spec = decoder_of(tiny()), LoraSpec(2, 4)
    network.norm.weight.data[-1] = value
    with pytest.raises(cplcore.UserError, match=r"model\.norm\.weight is not all finite"):
        write_checkpoint(tmp_path, network, ChatTokenizer(tiny()), torch.float32, Ranks("cpu"), AdapterMetadata({}))
    inject_lora(network, spec)
    initialise_lora(network, 0)
    with pytest.raises(cplcore.UserError, match="--lora-alpha"):
        copy_adapter(network, LoraSpec(2, 1e308), "base", None, AdapterMetadata({}))
    list(lora_modules(network))[-1].a.data[0, 0] = value
    with pytest.raises(cplcore.UserError, match=r"lora_A\.weight is not all finite"):
        copy_adapter(network, spec, "base", None, AdapterMetadata({}))
    assert not list(tmp_path.iterdir())
