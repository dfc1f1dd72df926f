"""Log-probabilities, gradients, and greedy and beam outputs, against transformers and peft."""

import pytest
import torch
from safetensors.torch import load_file

from cplcore import Model, train
from cplcore.decoding.cache import KeyValueCache, bytes_per_row
from cplcore.decoding.engine import CPU_PACE
from cplcore.model.adapter import peft_tensors
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion
from cplcore.settings import TrainSettings
from cplcore.training.data import as_training_data
from cplcore.training.plan import make_plan, with_run_defaults
from cplcore.training.run import build_trainer
from tests.support.decoding import CPU, LIKE_A_GPU, ROWS, SENTENCES, generate, make_generator
from tests.support.oracle import example_pairs
from tests.support.translators import (
    FLAN_T5_SMALL,
    IN_TRANSFORMERS,
    LANGUAGES,
    T5_SMALL,
    TwoSidedOracle,
    as_prompt,
    write_adapter,
    write_translator,
)
from tests.training.test_objective import PLACES

REAL = [pytest.param(name, marks=pytest.mark.slow) for name in (T5_SMALL, FLAN_T5_SMALL)]
PAIRS = [{key: " ".join(v.split()) if isinstance(v, str) else v for key, v in own.items()} for own in example_pairs(3)]


def our_logprobs(model, texts):
    """Of each (prompt, answer), all in one pass."""
    prompts, answers = zip(*texts, strict=True)
    tokens = model.tokenizer.encode_prompts(list(map(model.prompter.brought, prompts)))
    answers, network = model.tokenizer.encode_answers(answers), model.training_network()
    padded = PackedPass(network)(network.pack(list(map(Completion, tokens, answers)), CPU))
    return [row[: len(answer)] for row, answer in zip(padded, answers, strict=True)]


def assert_logprobs_match(folder, family, adapter=None, oracle=None):
    texts = [(pair[f"{side}_prompt"], pair[side]) for pair in PAIRS for side in ("chosen", "rejected")]
    texts = [*dict.fromkeys(texts), ("a", "")]
    oracle = oracle or TwoSidedOracle(folder, family, adapter)
    with torch.no_grad():
        ours = our_logprobs(Model(folder, adapter, device="cpu", **LANGUAGES), texts)
        for own, text in zip(ours, texts, strict=True):
            torch.testing.assert_close(own.double(), oracle.logprobs(*text), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_logprobs(translator, family):
    assert_logprobs_match(translator(family), family)


def assert_step_matches(folder, family, adapter, tolerance=5e-5, **options):
    model = Model(folder, adapter, **LANGUAGES, **{"dtype": "float32"} | options)
    settings = with_run_defaults(TrainSettings(objective="cpl", max_grad_norm=1e9), model)
    model.check_kernels()
    trainer = build_trainer(model, settings)
    step = trainer.prepare(make_plan(model, [as_training_data(PAIRS)], None, settings).groups)
    figures = trainer.finish(trainer.launch(step, lr=0.0))

    oracle = TwoSidedOracle(folder, family, adapter, torch.float64)
    (loss := oracle.step_loss(PAIRS)).backward()
    expected = {n.replace(".default", ""): w.grad for n, w in oracle.model.named_parameters() if w.requires_grad}
    for weight in trainer.parallel.parameters:
        weight.data = weight.grad  # to read the gradients under PEFT's names
    ours = dict(peft_tensors(trainer.network))
    assert figures["loss"] == pytest.approx(loss.item(), rel=tolerance / 10)
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (ours[name].cpu() - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_a_cpl_step_and_every_lora_gradient(translator, tmp_path, family):
    adapter = write_adapter(translator(family), family, tmp_path)
    assert_step_matches(translator(family), family, adapter, 5e-4 if "/" in family else 5e-5, device="cpu")


@pytest.mark.parametrize(("backend", "device"), PLACES[1:])
@pytest.mark.parametrize(("family", "targets"), [("t5", ["q", "v"]), ("mbart50", ["v_proj", "fc2"])])
def test_the_same_on_the_kernels_and_with_chosen_targets(translator, tmp_path, family, targets, backend, device):
    adapter = write_adapter(translator(family), family, tmp_path, targets)
    assert_step_matches(translator(family), family, adapter, backend=backend, device=device)


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_the_gradients_of_all_weights_under_checkpointing(translator, family):
    model, texts = Model(translator(family), device="cpu", **LANGUAGES), [(r["src"], r["ref"]) for r in ROWS[:3]]
    network, oracle = model.training_network(), TwoSidedOracle(translator(family), family, dtype=torch.float64)
    network.requires_grad_(True).activation_checkpointing = True
    torch.cat(our_logprobs(model, texts)).sum().backward()
    sum(oracle.logprobs(*text).sum() for text in texts).backward()
    theirs = dict(oracle.model.named_parameters(remove_duplicate=False))
    trained = [(weight, parts) for weight, parts in network.checkpoint_layout() if weight.requires_grad]
    assert sum(len(parts) for _, parts in trained) == sum(w.grad is not None for w in oracle.model.parameters())
    for weight, parts in trained:
        expected = torch.cat([theirs[name].grad for name in parts])
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm(), parts


def assert_outputs_match(folder, family, beams, monkeypatch, adapter=None, **options):
    """In a cache so small that later sentences take over the rows of earlier ones."""
    create, is_real, sentences = KeyValueCache.__init__, "/" in family, SENTENCES[: 5 if "/" in family else 7]

    def poisoned(cache, *arguments):
        create(cache, *arguments)
        for layer in cache.states.layers:
            layer.fill_(torch.nan)

    monkeypatch.setattr(KeyValueCache, "__init__", poisoned)
    limit = 40 if is_real else 9
    generator = make_generator(folder, adapter=adapter, max_new_tokens=limit, dtype="float32", **options)
    generator.beams = beams
    engine, oracle = generator.engine(), TwoSidedOracle(folder, family, adapter)
    requests = [task.request for task in generator.tasks([(own, "sent", (None,) * beams) for own in sentences])]
    if not is_real:
        engine.stop_ids = range(5, 300, 9)
    engine.cache_bytes = 2 * max(own.rows(4) for own in requests) * bytes_per_row(engine.model.config, torch.float32)
    expected = [
        [oracle.generate(as_prompt(family, own.src), limit, engine.stop_ids, num_beams=beams)] for own in sentences
    ]
    assert len({tuple(tokens) for ((tokens, _),) in expected}) > 1, "the source must matter"
    for engine.pace in (CPU_PACE, LIKE_A_GPU):
        assert generate(engine, requests) == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_greedy_and_beam_outputs(translator, monkeypatch, family, beams):
    assert_outputs_match(translator(family), family, beams, monkeypatch)


@pytest.mark.parametrize(("backend", "device"), PLACES[1:])
@pytest.mark.parametrize(("family", "beams"), [("mt5", 1), ("mbart50", 1), ("nllb", 3)])
def test_the_outputs_of_an_adapter_on_the_kernels(translator, tmp_path, monkeypatch, family, beams, backend, device):
    adapter = write_adapter(translator(family), family, tmp_path)
    assert_outputs_match(
        translator(family), family, beams, monkeypatch, adapter, backend=backend, on=torch.device(device)
    )


def test_an_output_may_reach_the_last_learned_position_in_the_middle_of_a_burst(tmp_path):
    folder = write_translator(tmp_path, "mbart", max_position_embeddings=30)
    generator = make_generator(folder, dtype="float32")
    engine, (task,) = generator.engine(), generator.tasks([(SENTENCES[1], "sent", (None,))])
    engine.pace, engine.stop_ids = LIKE_A_GPU, [3]
    tokens, cut_off = TwoSidedOracle(folder, "mbart").generate(SENTENCES[1].src, 30, [3])
    assert cut_off and generate(engine, [task.request]) == [[(tokens, True)]]


def assert_adapter_and_export_load(folder, family, cpl, tmp_path):
    from peft import get_peft_model_state_dict

    model, adapter, out = Model(folder, device="cpu", **LANGUAGES), tmp_path / "adapter", tmp_path / "out"
    train(model, PAIRS, objective="cpl", max_steps=2, lr=0.01, warmup=0)
    model.save(adapter)
    adapted, base = TwoSidedOracle(folder, family, adapter), TwoSidedOracle(folder, family)
    assert get_peft_model_state_dict(adapted.model).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    assert (adapted.logprobs("a", "le") - base.logprobs("a", "le")).abs().max() > 0.01
    cpl("export", model=folder, adapter=adapter, out=out)
    assert_logprobs_match(folder, family, adapter, adapted)
    assert_logprobs_match(folder, family, adapter, TwoSidedOracle(out, family, dtype="auto"))
    assert_logprobs_match(out, family, None, adapted)


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_peft_loads_our_adapter_and_transformers_our_export(translator, cpl, tmp_path, family):
    assert_adapter_and_export_load(translator(family), family, cpl, tmp_path)
