"""`share_prompts` gives what the unchanged model gives. `make test-all` runs these under transformers 5 too."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cpl_kernels import share_prompts, tree_attention
from cpl_kernels.attention import shared_prompts
from tests.kernels.helpers import assert_close, assert_identical, error, python

transformers = pytest.importorskip("transformers")

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50, "pad_token_id": 1}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 2, "eos_token_id": 3}
WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": GROUPED | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": GROUPED | WINDOW,
    "gemma2": GROUPED | WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 7},
    "granite": GROUPED | {"attention_multiplier": 0.7},
    "phi": GROUPED,
    # These depend on where a sequence starts.
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "hunyuan_v1_dense": GROUPED,
}
PROMPT = [7, 1, 8, 0, 9, 10, 11]  # the mask says what is padding, whatever the token
SEQUENCES = [[*PROMPT, 12, 13, 1], [*PROMPT, 12, 14, 15, 16], [*PROMPT, 20], [*PROMPT, 20], [7, 1, 30], PROMPT[:5]]
WIDTH = 13


def make(family="llama", implementation="eager", **changes):
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, GROUPED) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    for weight in model.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    return model.train()


def padded(sequences=SEQUENCES, side="both", device="cpu"):
    ids, mask = torch.full((len(sequences), WIDTH), 7), torch.zeros(len(sequences), WIDTH, dtype=torch.long)
    for row, sequence in enumerate(sequences):
        spare = WIDTH - len(sequence)
        start = {"right": 0, "left": spare, "both": min(spare, row % 3)}[side]
        ids[row, start : start + len(sequence)], mask[row, start : start + len(sequence)] = torch.tensor(sequence), 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def outputs_and_gradients(model, batch):
    """Return the logits and each layer's hidden states at real positions, and the gradients of a loss on the logits."""
    model.zero_grad()
    output, is_real = model(**batch, output_hidden_states=True), batch["attention_mask"].bool()
    logits = output.logits[is_real]
    (logits.log_softmax(1) * torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()).sum().backward()
    # One tensor, since some gradients, such as that of a key's bias, are zero but for rounding.
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    return [logits.detach(), *(states[is_real].detach() for states in output.hidden_states), gradients]


def rows_computed(model):
    """Return a list that gets the number of tokens in each of the model's passes."""
    counts, layer = [], next(module for module in model.modules() if type(module).__name__.endswith("MLP"))
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel()))
    return counts


def distinct_prefixes(sequences):
    return len({tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)})


def assert_shares_and_equals(plain, batch, rows=None):
    shared = share_prompts(copy.deepcopy(plain))
    counts = rows_computed(shared)
    assert_close(outputs_and_gradients(shared, batch), outputs_and_gradients(plain, batch), 1e-4)
    assert counts[0] == (rows or distinct_prefixes(SEQUENCES))


# ---- Equal numbers ----


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_windows_and_soft_caps_on_each_backend(where, monkeypatch, family):
    def on_backend(*arguments, backend, **options):
        return tree_attention(*arguments, **options, backend=where.backend)

    monkeypatch.setattr(shared_prompts, "tree_attention", on_backend)
    assert_shares_and_equals(make(family).to(where.device), padded(device=where.device))


@pytest.mark.parametrize("side", ["right", "left", "both"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_distinct_prefix_is_computed_once_however_it_is_padded(family, side):
    batch = padded(side=side)
    if family in ("gpt2", "hunyuan_v1_dense"):
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_shares_and_equals(make(family), batch)


@pytest.mark.parametrize("family", ["gpt2", "hunyuan_v1_dense"])
def test_where_the_first_position_matters_only_sequences_that_start_alike_share(family):
    batch = padded()
    starts = batch["attention_mask"].argmax(1).tolist()
    by_start = [[row for row, own in zip(SEQUENCES, starts, strict=True) if own == start] for start in set(starts)]
    assert_shares_and_equals(make(family), batch, sum(map(distinct_prefixes, by_start)))


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=WIDTH), min_size=1, max_size=5))
def test_any_batch(sequences):
    assert_shares_and_equals(make("mistral", "sdpa"), padded(sequences), distinct_prefixes(sequences))


def test_the_models_own_loss_without_a_mask_and_with_an_empty_row():
    plain, ids = make(), padded(side="right")["input_ids"]
    shared = share_prompts(copy.deepcopy(plain))
    assert_close(*([model(ids, labels=ids).loss.detach()] for model in (shared, plain)))
    assert_shares_and_equals(plain, padded([*SEQUENCES, []]))


@pytest.mark.skipif(transformers.__version__ >= "5", reason="it refuses SDPA for this model")
def test_a_soft_cap_is_left_out_where_transformers_leaves_it_out():
    assert_shares_and_equals(make("gemma2", "sdpa"), padded())


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_checkpointed_passes_keep_their_own_trees_until_one_backward(family, wrap, reentrant):
    plain = wrap(make(family))
    shared = share_prompts(copy.deepcopy(plain))
    shared.gradient_checkpointing_enable({"use_reentrant": reentrant})
    shared.enable_input_require_grads()
    batches = [padded(side="right"), padded(SEQUENCES[3:], "right"), padded(side="right") | {"use_cache": True}]
    for model in (shared, plain):
        sum(model(**batch).logits[batch["attention_mask"] > 0].square().mean() for batch in batches).backward()
    gradients = ([w.grad.flatten() for w in model.parameters() if w.requires_grad] for model in (shared, plain))
    assert_close(*([torch.cat(parts)] for parts in gradients), 1e-4)


def test_the_line_may_come_before_peft_and_may_be_repeated():
    shared, plain = with_lora(share_prompts(share_prompts(make()))), with_lora(make())
    counts = rows_computed(shared)
    assert_close(*(outputs_and_gradients(model, padded()) for model in (shared, plain)), 1e-4)
    assert counts == [distinct_prefixes(SEQUENCES)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_autocast_it_is_as_close_to_float64_as_the_unchanged_model(device):
    plain, batch = make("qwen3", "sdpa").to(device), padded(device=device)
    exact = outputs_and_gradients(copy.deepcopy(plain).double(), batch)
    errors = []
    for model in (share_prompts(copy.deepcopy(plain)), plain):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        errors.append(torch.tensor(list(map(error, outputs_and_gradients(model, batch), exact))))
    assert errors[1].max() > 1e-3 and (errors[0] <= 2 * errors[1]).all()


def check_rank(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    batches, plain = [padded(), padded(SEQUENCES[1:4], "left")], make("gemma2")
    expected = sum(outputs_and_gradients(plain, batch)[-1] for batch in batches) / 2
    replicated, sharded = (share_prompts(make("gemma2")) for _ in range(2))
    wrapped = DistributedDataParallel(replicated)
    for _ in range(2):  # DDP reports a parameter without a gradient only in the next step
        assert_close(outputs_and_gradients(wrapped, batches[rank])[-1:], [expected], 1e-4)

    sharded.gradient_checkpointing_enable({"use_reentrant": False})
    mesh, counts = dist.init_device_mesh("cpu", (2,)), rows_computed(sharded)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    logits = sharded(**batches[rank]).logits[batches[rank]["attention_mask"].bool()]
    (logits.log_softmax(1) * torch.arange(logits.numel()).view_as(logits).cos()).sum().backward()
    assert_close(
        [torch.cat([weight.grad.full_tensor().flatten() for weight in sharded.parameters()])], [expected], 1e-4
    )
    assert counts[0] == distinct_prefixes([SEQUENCES, SEQUENCES[1:4]][rank])
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp2_average_two_ranks_with_different_trees(tmp_path):
    torch.multiprocessing.spawn(check_rank, (tmp_path / "rendezvous",), nprocs=2)


@pytest.mark.slow
def test_a_compiled_model():
    torch.compiler.reset()
    plain = make()
    compiled = torch.compile(share_prompts(copy.deepcopy(plain)), backend="aot_eager")
    for batch in (padded(), padded(SEQUENCES[2:], "left")):
        assert_close(outputs_and_gradients(compiled, batch), outputs_and_gradients(plain, batch), 1e-4)


# ---- The rest of the model, and of the process ----


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_shares_prompts_with_its_own_weights(duplicate):
    original = share_prompts(make())
    copied = duplicate(original)
    for weight in original.parameters():
        weight.data.zero_()
    counts = rows_computed(copied)
    assert_close(outputs_and_gradients(copied, padded()), outputs_and_gradients(make(), padded()), 1e-4)
    assert counts == [distinct_prefixes(SEQUENCES)]


def test_the_saved_files_are_those_of_the_unchanged_model(tmp_path):
    for name, model in {"shared": share_prompts(make()), "plain": make()}.items():
        model(**padded())
        model.save_pretrained(tmp_path / name)
    shared, plain = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in tmp_path.iterdir())
    assert shared == plain and "model.safetensors" in plain


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_generate_gives_the_same_tokens(options, training):
    models = share_prompts(make("mistral")), make("mistral")
    options = options | {"max_new_tokens": 6, "do_sample": False}
    assert_identical(*(model.train(training).generate(**padded(side="left"), **options) for model in models))


def test_a_model_with_the_same_config_is_untouched_even_after_an_error():
    shared = make()
    other = type(shared)(shared.config)
    before, counts = outputs_and_gradients(other, padded()), rows_computed(other)
    share_prompts(shared)(**padded())
    with pytest.raises(IndexError):
        shared(torch.tensor([[5, 99]]))
    assert_identical(outputs_and_gradients(other, padded()), before)
    assert counts == [len(SEQUENCES) * WIDTH]


def test_the_cache_of_a_shared_pass_cannot_be_used_by_mistake():
    model, ids = share_prompts(make()), torch.tensor([PROMPT])
    with pytest.raises(ValueError, match="use_cache=True"):
        model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values)
    with torch.no_grad():  # in inference, a cache is the default
        last = model(ids[:, -1:], past_key_values=model.eval()(ids[:, :-1]).past_key_values).logits[:, 0]
        assert_close([last], [make()(ids).logits[:, -1]])


@pytest.mark.slow
def test_the_package_does_not_import_transformers():
    assert python("-c", "import sys; from cpl_kernels import share_prompts; print('transformers' in sys.modules)") == (
        "False\n"
    )


# ---- Batches that take the model's own path ----

IDS = padded(side="right")["input_ids"]
UNPACKABLE = {
    "embeddings": {"inputs_embeds": torch.linspace(-1, 1, 2 * 3 * 32).view(2, 3, 32)},
    "a 4-D mask": {"input_ids": IDS, "attention_mask": torch.zeros(len(IDS), 1, WIDTH, WIDTH)},
    "packed sequences": {"input_ids": IDS, "position_ids": torch.arange(WIDTH).expand_as(IDS) % 5},
    "a hole": {"input_ids": IDS, "attention_mask": (torch.arange(WIDTH) != 4).long().expand_as(IDS)},
    "attention weights": {"input_ids": IDS, "output_attentions": True},
    "a cache": {"input_ids": IDS, "use_cache": True},
}


@pytest.mark.parametrize("case", UNPACKABLE)
def test_a_batch_that_cannot_be_packed_gives_the_very_same_bits(case):
    inputs = {"use_cache": False} | UNPACKABLE[case]
    assert_identical(share_prompts(make())(**inputs).logits, make()(**inputs).logits)


def test_neftune_takes_the_models_own_path_and_data_parallel_is_refused():
    model = share_prompts(make())
    counts, model.get_input_embeddings().neftune_noise_alpha = rows_computed(model), 5.0
    model(**padded())
    assert counts == [len(SEQUENCES) * WIDTH]
    with pytest.raises(ValueError, match="torchrun"):
        [module._replicate_for_data_parallel() for module in model.modules()]  # as `replicate` does on GPUs


def test_rope_that_stretches_with_the_batch_is_shared_only_below_its_limit():
    stretching = partial(make, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    assert_shares_and_equals(stretching(max_position_embeddings=WIDTH + 1), padded())
    assert_shares_and_equals(stretching(max_position_embeddings=8), padded(), len(SEQUENCES) * WIDTH)


def test_a_multimodal_model_shares_text_and_takes_its_own_path_with_an_image():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SHAPE | GROUPED | WINDOW,
        vision_config=vision | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=1,
        image_token_index=30,
    )
    plain = transformers.Gemma3ForConditionalGeneration(config).eval()
    shared, batch = share_prompts(copy.deepcopy(plain)), padded() | {"use_cache": False}
    counts, is_real = rows_computed(shared.get_decoder()), batch["attention_mask"].bool()
    image = {"pixel_values": torch.ones(1, 3, 4, 4), "token_type_ids": (batch["input_ids"] == 30).long()}
    assert_identical(*(model(**batch, **image).logits for model in (shared, plain)))
    assert_close(*([model(**batch).logits[is_real].detach()] for model in (shared, plain)), 1e-4)
    assert counts == [len(SEQUENCES) * WIDTH, distinct_prefixes(SEQUENCES)]


# ---- Models that are refused ----


@pytest.mark.parametrize(
    ("family", "changes", "part"),
    [
        ("mamba", {}, "recurrent or linear-attention layers"),
        ("qwen3_next", {"num_experts": 2}, "recurrent or linear-attention layers"),
        ("gpt_oss", {}, "attention sinks"),
        ("llama", {"attention_dropout": 0.1}, "attention dropout; load it with attention_dropout=0.0"),
        ("gpt2", {"attn_pdrop": 0.1}, "attention dropout; load it with attn_pdrop=0.0"),
        ("mixtral", {}, "a router's auxiliary loss"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_what_would_go_wrong_is_refused_by_name(family, changes, part):
    with torch.device("meta"):
        model = make(family, **changes)
    with pytest.raises(ValueError, match=f"{type(model).__name__}, which has .*{part}"):
        share_prompts(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_without_a_head_is_refused():
    with pytest.raises(ValueError, match="causal LM, not a LlamaModel"):
        share_prompts(make().model)


def test_dropout_that_is_turned_on_later_is_an_error():
    model = share_prompts(make())
    model.model.layers[1].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="takes dropout"):
        model(**padded())
