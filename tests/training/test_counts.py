"""Whole steps at the real models' sizes, on meta tensors, and the estimates of memory and arithmetic."""

import subprocess
import sys
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import counts, families
from benchmarks.support import models
from benchmarks.support.counting import counting
from benchmarks.support.steps import LORA
from benchmarks.support.workload import built_in, typical_slice
from cpl_kernels import pack_sequences, tree_attention
from cpl_kernels._common.backends import Kernels
from cpl_kernels.attention import triton_kernels
from cplcore.model.costs import MAX_MICRO_BATCH_TOKENS, footprint
from cplcore.model.decoder import Decoder
from cplcore.model.lora import inject_lora
from cplcore.model.network import PackedPass
from cplcore.model.packing import Completion, PackedBatch, packed_tokens
from tests.kernels.helpers import branching_sequences
from tests.support.commands import ROOT
from tests.support.library import decoder_of
from tests.support.oracle import Oracle, write_peft_adapter
from tests.support.triton_on_a_cpu import INTERPRETED

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def config_of(name, **changes):
    return replace(models.shape_config(models.SHAPES[name]), **changes)


def tokens_of(groups):
    return packed_tokens(completion for group in groups for completion in group.completions)


def test_a_step_of_qwen3_8b_keeps_to_its_launches_and_bytes():
    counted = counts.measure(config_of("Qwen3-8B"), typical_slice(built_in(500, 151_936), 16))
    assert 2100 < counted["packed_tokens"] < 2400
    per_step = 2172 / counted["packed_tokens"]  # the limits are for that many
    assert counted["launches"] <= 2400 and counted["launches_a_layer"] <= 70
    assert counted["gb_outside_base_products"] * per_step <= 72
    assert counted["key_gradient_most_work_over_mean"] <= 4
    assert 10 < counted["gb_kept_for_backward"] * per_step <= 11
    assert counted["most_scores_over_visible"] <= 2.2
    assert counted["by_cause"]["base and head products"]["launches"] == 36 * 8 - 1 + 2
    assert counted["by_cause"]["attention"]["launches"] == 36


def test_the_counter_on_a_case_worked_by_hand():
    x, weight = torch.empty(10, 4, device="meta", requires_grad=True), torch.empty(6, 4, device="meta")
    with counting([weight]) as count:
        (x @ weight.T).view(-1).sin()
    assert dict(count.launches) == {"base and head products": 1, "the rest": 1}
    assert (count.moved.total(), sum(count.kept.values()), count.peak) == (4 * (40 + 24 + 3 * 60), 4 * 60, 4 * 120)
    with pytest.raises(RuntimeError, match="left on the host"), counting([]):
        x[torch.tensor([0])]


@INTERPRETED
def test_the_counted_scores_are_those_that_the_kernels_compute(monkeypatch):
    tree = pack_sequences([[7] * 40 + tokens for tokens in branching_sequences(9, 40, seed=2)])
    loops, loop = [], triton_kernels.run_time_range
    q, kv = (torch.ones(len(tree.tokens), heads, 16, requires_grad=True) for heads in (3, 1))
    monkeypatch.setattr(triton_kernels, "_INTERPRETER_TILES", None)
    tree_attention(q, kv, kv, tree, backend="triton")  # the self-check
    monkeypatch.setattr(triton_kernels, "run_time_range", lambda *bounds: loops.append(loop(*bounds)) or loops[-1])
    tree_attention(q, kv, kv, tree, backend="triton").sum().backward()
    counted = 2 * counts.query_tile_scores(tree, 3, 32, 32) + counts.key_tile_scores(tree, 3, 32, 32)
    assert sorted(32 * 32 * len(steps) for steps in loops[: len(counted)]) == sorted(counted)
    assert loops[len(counted) :]  # those that add up the distant keys' sums


@pytest.mark.parametrize(
    ("shape", "backend", "checkpointing"),
    [
        ("Qwen3-4B", "triton", False),
        ("Llama-3-8B", "triton", False),
        ("Qwen3-8B", "triton", True),
        ("Qwen3-8B", "torch", False),
    ],
)
def test_a_tokens_memory_is_what_a_step_allocates(shape, backend, checkpointing, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.rms_norm", lambda x, *_: x.sin())  # CUDA's keeps just its input
    model = counts.meta_model(config_of(shape, num_hidden_layers=8, vocab_size=1000))
    model.kernels, model.activation_checkpointing = Kernels.all_on(backend)._replace(attention="triton"), checkpointing
    groups = built_in(12, 1000)
    allocated = counts.count_step(model, groups).peak / tokens_of(groups)
    assert (
        allocated < footprint(model, torch.bfloat16, GPU, 1).bytes_per_token < (2 if checkpointing else 1.6) * allocated
    )


@pytest.mark.parametrize(("name", "limit"), [("Qwen3-8B", 11), pytest.param("Qwen3-32B", 30, marks=pytest.mark.slow)])
def test_nf4_keeps_to_its_memory_and_traffic(name, limit):
    groups = typical_slice(built_in(500, 151_936), 16)
    counted = counts.measure_memory(config_of(name), groups, quantized=True)
    assert counted["gb_held_at_peak"] < counted["gb_planned"] <= limit
    if name == "Qwen3-8B":
        assert (
            30
            < counted["gb_moved"] - counts.count_step(counts.meta_model(config_of(name)), groups).moved.total() / 1e9
            <= 40
        )


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_expanded_weight_is_kept_for_backward(backend):
    def peak(quantized):
        model = counts.meta_model(config_of("Qwen3-8B", num_hidden_layers=6, vocab_size=1000), quantized)
        model.kernels = Kernels.all_on(backend)._replace(attention="triton")
        model.layers[2].out.lora = None
        return counts.count_step(model, built_in(3, 1000)).peak

    largest = 2 * 12_288 * 4096  # PyTorch expands through float32
    assert 0 < peak(True) - peak(False) <= largest * (2 if backend == "triton" else 6)


def test_the_default_budget_of_qwen3_8b():
    lora = footprint(counts.meta_model(config_of("Qwen3-8B")), torch.bfloat16, GPU, 8)
    assert lora.weights == pytest.approx(16.56e9, rel=1e-3)
    assert (
        2400
        < lora.tokens_within(40e9)
        < lora.tokens_within(80e9)
        < lora.tokens_within(10**12)
        == MAX_MICRO_BATCH_TOKENS
    )
    assert lora.at(lora.tokens_within(40e9)) <= 40e9 and lora.tokens_within(1e9) == 1


def peak_of_a_sharded_run(ranks):
    """Print one rank's true peak, from the allocator's own record, and the estimate. The other ranks are stand-ins."""
    from torch.profiler import profile
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from cplcore.runtime.ranks import Ranks
    from cplcore.settings import TrainSettings
    from cplcore.training.parallel import Sharded
    from cplcore.training.trainer import Trainer

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    # The head's scratch space is made small, since the estimate below leaves out the headroom that covers it.
    sys.modules["cpl_kernels.logprobs.reference"].CPU_SCRATCH_BYTES = 2**20
    Ranks.gather = lambda self, value: [value]
    # Qwen3-8B's proportions: the embedding and head are as large as six layers.
    config = config_of(
        "tiny", hidden_size=256, intermediate_size=768, head_dim=64, num_hidden_layers=6, vocab_size=9000
    )
    options = TrainSettings(objective="cpl", lora_rank=0, micro_batch_tokens=1)
    groups = [
        replace(g, completions=[Completion(p[:9], a[:9]) for p, a in g.completions]) for g in built_in(2 * ranks, 999)
    ]
    packed_pass = PackedPass(Decoder.empty(config))
    packed_pass.network.kernels = Kernels.all_on("torch")
    with profile(profile_memory=True) as recorded:
        trainer = Trainer(Sharded(packed_pass, Ranks("cpu", 0, ranks), torch.bfloat16), torch.bfloat16, options, None)
        for _ in range(2):
            trainer.launch(trainer.prepare(groups), lr=1e-3)
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    memory = footprint(packed_pass.network, torch.bfloat16, torch.device("meta"), ranks)
    estimate = memory.at(max(tokens_of([group]) for group in groups))
    print(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")), estimate)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_estimate_covers_what_fsdp_gathers(ranks):
    code = f"from tests.training.test_counts import peak_of_a_sharded_run as run; run({ranks})"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak, estimate = map(int, done.stdout.split())
    assert peak < estimate < 1.5 * peak


@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj", "v_proj"]], ids=str)
def test_the_flops_are_those_that_pytorch_counts_in_transformers(tiny, tmp_path, targets):
    adapter = targets and str(write_peft_adapter(tiny("llama"), tmp_path, target_modules=targets))
    theirs, ids = Oracle(tiny("llama"), adapter).model, np.arange(41, dtype=np.int32)
    theirs.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        theirs(input_ids=torch.arange(40)[None]).logits.sum().backward()
    by_operator = {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}

    model = decoder_of(tiny("llama"), adapter)
    if not adapter:
        model.requires_grad_(True)
    batch = PackedBatch([Completion(ids[:1], ids[1:])], CPU)
    # Their attention computes the whole square, of which 40 * 41 / 2 scores are visible. With K frozen in the first
    # layer, they also skip one of the twelve products.
    angles = sum(
        sum(flops.values()) for name, flops in counter.get_flop_counts().items() if name.endswith("rotary_emb")
    )
    square = by_operator["aten.bmm"] - angles
    square *= 12 / 11 if targets == ["q_proj", "v_proj"] else 1
    assert model.useful_flops(batch) == by_operator["aten.mm"] + round(square * 41 / 80)


def test_the_flops_of_a_packed_pass_are_those_that_pytorch_counts_in_ours(monkeypatch):
    model = models.random_model(models.SHAPES["tiny"], CPU, torch.float32)
    inject_lora(
        model, replace(LORA, targets=frozenset({"model.layers.1.mlp.down_proj", "model.layers.0.self_attn.o_proj"}))
    )
    model.requires_grad_(True)
    monkeypatch.setattr("cpl_kernels._common.matmul.prefers_onednn", lambda: False)
    monkeypatch.setattr("cplcore.model.network.linear_logprobs", lambda x, head, *_, **__: (x @ head.T).sum(1))
    batch = PackedBatch([completion for group in built_in(2, 1024) for completion in group.completions], CPU)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        PackedPass(model)(batch).sum().backward()
    batch.visible_keys = lambda window: 0  # the counter cannot see into our attention
    assert model.useful_flops(batch) == counter.get_total_flops()


@pytest.mark.parametrize("name", ["Gemma 3 4B", "Aya Expanse 8B", "Hunyuan-MT 7B"])
def test_the_other_families_keep_to_the_fused_path_and_to_their_estimate(name):
    groups, shape = built_in(12, 1000), families.MODELS[name] | {"num_hidden_layers": 6, "vocab_size": 1000}
    model, llama = (counts.meta_model(models.shape_config(sizes)) for sizes in families.with_its_llama(shape).values())
    step = counts.count_step(model, groups)
    assert step.launches.total() <= counts.count_step(llama, groups).launches.total() + 6 * 6 + 12
    allocated = step.peak / tokens_of(groups)
    assert allocated < footprint(model, torch.bfloat16, GPU, 1).bytes_per_token < 1.6 * allocated


def test_the_flops_with_a_parallel_mlp_and_a_window(tiny, tmp_path):
    adapter, ids = str(write_peft_adapter(tiny("cohere2"), tmp_path)), np.arange(41, dtype=np.int32)
    theirs = Oracle(tiny("cohere2"), adapter).model
    with FlopCounterMode(display=False) as counter:
        theirs(input_ids=torch.arange(40)[None]).logits.sum().backward()
    visible = 40 * 41 // 2 + 7 * 8 // 2 + 33 * 7  # in the full layer, and in the one with a window of 7
    expected = counter.get_flop_counts()["Global"][torch.ops.aten.mm] + 12 * 32 * visible
    assert (
        decoder_of(tiny("cohere2"), adapter).useful_flops(PackedBatch([Completion(ids[:1], ids[1:])], CPU)) == expected
    )
