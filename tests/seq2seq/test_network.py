"""Log-probabilities, gradients, and greedy and beam outputs, against transformers and peft."""

import pytest
import torch

from cplcore import Model
from cplcore.decoding.engine import bytes_per_slot
from cplcore.decoding.scheduler import CPU_LIMITS
from cplcore.model.adapter import peft_tensors
from cplcore.settings import TrainSettings
from cplcore.training.data import as_training_data
from cplcore.training.plan import make_plan, with_run_defaults
from cplcore.training.run import build_trainer
from tests.support.decoding import LIKE_A_GPU, ROWS, SENTENCES, generate, make_generator
from tests.support.translators import (
    IN_TRANSFORMERS,
    LANGUAGES,
    PAIRS,
    REAL,
    Seq2SeqOracle,
    as_prompt,
    assert_adapter_and_export_load,
    assert_logprobs_match,
    our_logprobs,
    write_adapter,
    write_translator,
)
from tests.support.triton_on_a_cpu import ON_A_CPU

# mBART-25 has the network of mBART-50, and M2M-100 that of NLLB.
NETWORKS = ["t5", "mt5", "mbart50", "nllb", "transformer-base", *REAL]
KERNELS = [
    pytest.param("triton", "cpu", marks=ON_A_CPU),
    *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("torch", "triton")),
]


@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_logprobs_equal_transformers(translator, family):
    assert_logprobs_match(translator(family), family)


def assert_step_matches(folder, family, adapter, tolerance=5e-5, **options):
    model = Model(folder, adapter, **LANGUAGES, **{"dtype": "float32"} | options)
    settings = with_run_defaults(TrainSettings(objective="cpl", max_grad_norm=1e9), model)
    model.check_kernels()
    trainer = build_trainer(model, settings)
    step = trainer.prepare(make_plan(model, [as_training_data(PAIRS)], None, settings).groups)
    metrics = trainer.finish(trainer.launch(step, lr=0.0))

    oracle = Seq2SeqOracle(folder, family, adapter, torch.float64)
    (loss := oracle.step_loss(PAIRS)).backward()
    expected = {n.replace(".default", ""): w.grad for n, w in oracle.model.named_parameters() if w.requires_grad}
    for weight in trainer.parallel.parameters:
        weight.data = weight.grad  # to read the gradients under PEFT's names
    ours = dict(peft_tensors(trainer.network))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=tolerance / 10)
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (ours[name].cpu() - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize("family", NETWORKS)
def test_a_cpl_steps_loss_and_lora_gradients_equal_pefts(translator, tmp_path, family):
    adapter = write_adapter(translator(family), family, tmp_path)
    assert_step_matches(translator(family), family, adapter, 5e-4 if "/" in family else 5e-5, device="cpu")


@pytest.mark.parametrize(("backend", "device"), KERNELS)
@pytest.mark.parametrize(("family", "targets"), [("t5", ["q", "v"]), ("mbart50", ["v_proj", "fc2"])])
def test_a_step_on_the_kernels_with_chosen_lora_targets_equals_pefts(
    translator, tmp_path, family, targets, backend, device
):
    adapter = write_adapter(translator(family), family, tmp_path, targets)
    assert_step_matches(translator(family), family, adapter, backend=backend, device=device)


@pytest.mark.parametrize("family", NETWORKS)
def test_all_gradients_under_checkpointing_equal_transformers(translator, family):
    model, texts = Model(translator(family), device="cpu", **LANGUAGES), [(r["src"], r["ref"]) for r in ROWS[:3]]
    network, oracle = model.training_network(), Seq2SeqOracle(translator(family), family, dtype=torch.float64)
    network.requires_grad_(True).activation_checkpointing = True
    torch.cat(our_logprobs(model, texts)).sum().backward()
    sum(oracle.logprobs(*text).sum() for text in texts).backward()
    theirs = dict(oracle.model.named_parameters(remove_duplicate=False))
    trained = [(weight, parts) for weight, parts in network.checkpoint_layout() if weight.requires_grad]
    assert sum(len(parts) for _, parts in trained) == sum(w.grad is not None for w in oracle.model.parameters())
    for weight, parts in trained:
        expected = torch.cat([theirs[name].grad for name in parts])
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm(), parts


def assert_outputs_match(folder, family, beams, adapter=None, **options):
    """Decode in a cache so small that later sentences take over the KV slots of earlier ones."""
    is_real = "/" in family
    sentences = SENTENCES[: 5 if is_real else 7]
    limit = 40 if is_real else 9
    generator = make_generator(folder, adapter=adapter, max_new_tokens=limit, dtype="float32", **options)
    generator.beams = beams
    engine, oracle = generator.engine(), Seq2SeqOracle(folder, family, adapter)
    requests = [
        task.request for task in generator.tasks([(sentence, "sent", (None,) * beams) for sentence in sentences])
    ]
    if not is_real:
        engine.stop_ids = range(5, 300, 9)
    slots = 2 * max(request.slots_needed(4) for request in requests)
    engine.cache_bytes = slots * bytes_per_slot(engine.model.config, torch.float32)
    expected = [
        [oracle.generate(as_prompt(family, sentence.src), limit, engine.stop_ids, num_beams=beams)]
        for sentence in sentences
    ]
    assert len({tuple(tokens) for ((tokens, _),) in expected}) > 1, "the source must matter"
    for engine.limits in (CPU_LIMITS, LIKE_A_GPU):
        assert generate(engine, requests) == expected


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [*IN_TRANSFORMERS, *REAL])
def test_greedy_and_beam_outputs_equal_transformers(translator, cached_states, family, beams):
    assert_outputs_match(translator(family), family, beams)


@pytest.mark.parametrize(("backend", "device"), KERNELS)
@pytest.mark.parametrize(("family", "beams"), [("mt5", 1), ("mbart50", 1), ("nllb", 3)])
def test_an_adapters_outputs_on_the_kernels_equal_pefts(
    translator, tmp_path, cached_states, family, beams, backend, device
):
    adapter = write_adapter(translator(family), family, tmp_path)
    assert_outputs_match(translator(family), family, beams, adapter, backend=backend, on=torch.device(device))


def test_an_output_may_reach_the_last_learned_position_between_two_syncs(tmp_path):
    folder = write_translator(tmp_path, "mbart", max_position_embeddings=30)
    generator = make_generator(folder, dtype="float32")
    engine, (task,) = generator.engine(), generator.tasks([(SENTENCES[1], "sent", (None,))])
    engine.limits, engine.stop_ids = LIKE_A_GPU, [3]
    tokens, cut_off = Seq2SeqOracle(folder, "mbart").generate(SENTENCES[1].src, 30, [3])
    assert cut_off and generate(engine, [task.request]) == [[(tokens, True)]]


@pytest.mark.parametrize("family", NETWORKS)
def test_peft_loads_our_adapter_and_transformers_our_export(translator, cpl, tmp_path, family):
    assert_adapter_and_export_load(translator(family), family, cpl, tmp_path)
