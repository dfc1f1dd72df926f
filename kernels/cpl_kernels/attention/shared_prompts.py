"""`share_prompts`: make a transformers model compute each distinct prefix of its batch once, and no padding.

The backbone's `forward` packs the batch into a tree, runs it as one sequence, and hands the hidden states back out as
[batch, length]. For that pass alone, the model's config names `tree_attention` as its attention implementation.
"""

import functools
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._common import NAMESPACE
from . import MAX_HEAD_DIM, tree_attention
from .tree import Tree, pack_sequences, send

_Model = TypeVar("_Model", bound=nn.Module)

_IMPLEMENTATION = f"{NAMESPACE}_tree"  # our name in transformers' registries, and the keyword that carries a tree
_HEAD_ARGUMENTS = "labels", "shift_labels", "num_items_in_batch", "logits_to_keep"  # a backbone gets these, unread
_CACHE_NAMES = "cache", "past_key_values"  # in later and in earlier releases of transformers
# These see only the distances between positions, so a sequence may move to position 0, and share however it was padded.
# RoPE alone does not ensure that: Hunyuan norms Q and K after it, and Ministral 3 scales Q by its position.
_RELATIVE_POSITIONS = {
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi", "phi3", "smollm3", "granite"),
    *("gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "cohere", "cohere2", "olmo", "olmo2", "olmo3"),
    *("apertus", "ernie4_5", "exaone4", "glm", "glm4", "gpt_neox", "nemotron", "seed_oss", "stablelm", "starcoder2"),
}


def share_prompts(model: _Model) -> _Model:
    """Change a transformers causal LM, or PEFT's wrapper of one, so that sequences share the tokens they begin with.

    A forward pass without a KV cache then computes each distinct prefix of its batch once, and skips padding. Outputs
    and gradients at real positions are those of the unchanged model, and hidden states at padding are zero. A batch
    that cannot be packed takes the model's usual path. The model is changed in place, and returned.

    Raises:
        ValueError: If the model has a part that would go wrong in a packed batch. The message names it.
    """
    causal_lm: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    # A backbone is a model without a head. It is mostly the decoder itself, but may hold it beside an image encoder.
    models = [module for module in causal_lm.modules() if hasattr(module, "get_output_embeddings")]
    backbones = [module for module in models if module.get_output_embeddings() is None]
    if causal_lm not in models or causal_lm in backbones or not backbones:
        raise ValueError(f"share_prompts takes a transformers causal LM, not a {type(model).__name__}")
    decoder, config = causal_lm.get_decoder(), causal_lm.config.get_text_config(decoder=True)
    decoder = decoder if decoder in backbones else backbones[0]  # transformers 4 may return the whole model
    attention_modules = [module for module in decoder.modules() if _calls_attention_interface(module)]
    if part := _unsupported_part(causal_lm, decoder, config, attention_modules):
        raise ValueError(f"share_prompts cannot change {type(causal_lm).__name__}, which has {part}")

    for module in attention_modules:
        if not isinstance(module.forward, _AttentionForward):
            module.forward = _AttentionForward(module)
    for backbone in backbones:  # a head may call either of two nested ones
        if decoder in backbone.modules() and not isinstance(backbone.forward, _BackboneForward):
            backbone.forward = _BackboneForward(backbone, decoder, config)
            backbone._replicate_for_data_parallel = _refuse_data_parallel
    return model


def _refuse_data_parallel() -> None:
    """Its replicas would all call the first device's module, from threads that share one config."""
    raise ValueError("share_prompts does not work under nn.DataParallel; start one process for each GPU with torchrun")


def _calls_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _unsupported_part(causal_lm: Any, decoder: nn.Module, config: Any, attention_modules: list[Any]) -> str | None:
    """Name what would make a packed batch give other numbers than a padded one, if there is anything."""
    options, modules = config.to_dict(), list(decoder.modules())
    stateful = r"Conv1d|Mamba|Recurrent|Rwkv|LSTM|DeltaNet|LinearAttention|Lightning"
    if names := [type(module).__name__ for module in modules if re.search(stateful, type(module).__name__)]:
        return f"recurrent or linear-attention layers ({names[0]})"
    if others := set(options.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        return f"layers of the type {min(others)}"
    if len(attention_modules) < getattr(config, "num_hidden_layers", 1):
        return "layers that do not use transformers' attention interface"
    if any(getattr(module, "sinks", None) is not None for module in attention_modules):
        return "attention sinks"
    if any(hasattr(module, "prepare_dynamic_mask") for module in attention_modules):
        return "a learned attention mask"
    for name, value in options.items():
        if value and re.search(r"att(n|ention).*drop", name):
            return f"attention dropout; load it with {name}=0.0"
        if value and name in ("router_aux_loss_coef", "output_router_logits"):
            return f"a router's auxiliary loss; to go without, load it with {name}={type(value)()}"
    is_causal = options.get("is_causal", True) and all(getattr(m, "is_causal", True) for m in attention_modules)
    if (
        not is_causal
        or causal_lm.config.is_encoder_decoder
        or options.get("use_bidirectional_attention") in (True, "all")
    ):
        return "attention that is not causal"
    counts_token_ids = any(hasattr(module, "create_position_ids_from_input_ids") for module in modules)
    if counts_token_ids or "position_ids" not in inspect.signature(type(decoder).forward).parameters:
        return "positions that do not come from position_ids"
    return None


# ---- The backbone: pack, run, unpack ----


class _BackboneForward:
    """Stands for a backbone's `forward`. It is an object, not a closure, so that a copy of the model gets its own."""

    def __init__(self, backbone: Any, decoder: nn.Module, config: Any) -> None:
        self.backbone, self.config, self.__wrapped__ = backbone, config, backbone.forward
        self.takes_keywords = bool(inspect.getfullargspec(inspect.unwrap(type(backbone).forward)).varkw)
        options = list(_flattened(config.to_dict()))
        # Without position_ids, most models count a left padding too. Those whose embedding reads the mask may not.
        embeddings = (module for module in decoder.modules() if isinstance(module, nn.Embedding))
        self.may_skip_padding = any("attention_mask" in inspect.signature(e.forward).parameters for e in embeddings)
        # These kinds of RoPE change their frequencies once the batch's largest position reaches a limit.
        self.position_limit = math.inf
        if any(name in ("type", "rope_type") and value in ("dynamic", "longrope") for name, value in options):
            self.position_limit = min(value for name, value in options if name.endswith("max_position_embeddings"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = kwargs | {"input_ids": args[0]} if args else kwargs  # models order their other arguments differently
        given = {name: value for name, value in given.items() if value is not None and name not in _HEAD_ARGUMENTS}
        if any(isinstance(given.get(name), _NoCache) for name in _CACHE_NAMES):
            raise ValueError("this cache is from a pass that shared its prompts; give that pass use_cache=True")
        # Unasked, transformers fills a cache in every pass. Only in inference is that likely to be read.
        has_default_cache = "use_cache" not in given and getattr(self.config, "use_cache", False)
        is_inference = not (self.backbone.training or torch.is_grad_enabled())
        wants_cache = given.get("use_cache") or (has_default_cache and is_inference)
        pack = torch.compiler.disable(self._pack)  # or a compiled model would trace it anew for each batch
        if wants_cache or len(args) > 1 or not self._is_plain_text(given) or not (packed := pack(given)):
            return self.__wrapped__(*args, **kwargs)

        tree, rows = packed
        output = self._run(tree, given)
        fields: dict[str, Any] = {"last_hidden_state": _unpack(output.last_hidden_state, rows)}
        if has_default_cache:
            fields |= {name: _NoCache() for name in _CACHE_NAMES if name in output.__dataclass_fields__}
        if output.hidden_states:
            fields["hidden_states"] = tuple(_unpack(states, rows) for states in output.hidden_states)
        output = type(output)(**fields)
        return output if given.get("return_dict", self.config.return_dict) else output.to_tuple()

    def _is_plain_text(self, given: dict[str, Any]) -> bool:
        """Tell whether a call has only token ids with their mask and positions, and asks only for hidden states."""
        ids = given.get("input_ids")
        if ids is None or ids.ndim != 2 or not ids.numel() or ids.is_meta:
            return False
        if self.backbone.training and hasattr(self.backbone.get_input_embeddings(), "neftune_noise_alpha"):
            return False  # NEFTune scales its noise by the batch's width
        defaults = {name: getattr(self.config, name, False) for name in ("output_attentions", "output_router_logits")}
        for name, value in (defaults | given).items():
            if name in ("attention_mask", "position_ids"):
                shapes = [ids.shape, (1, ids.shape[1])] if name == "position_ids" else [ids.shape]
                is_plain = isinstance(value, Tensor) and value.shape in shapes
            elif name.endswith("token_type_ids"):
                is_plain = isinstance(value, Tensor) and not value.any()
            else:  # anything else is a cache, embeddings, images, the bounds of packed sequences, or the like
                is_plain = value is False or name in ("input_ids", "return_dict", "output_hidden_states")
            if not is_plain:
                return False
        return True

    def _pack(self, given: dict[str, Any]) -> tuple[Tree, Tensor] | None:
        """Return the batch's tree and each token's row in it. None unless each sequence is one run of positions."""
        ids = given["input_ids"].cpu().long()
        columns = torch.arange(ids.shape[1], device="cpu")
        mask = given.get("attention_mask", torch.ones_like(ids)).cpu()
        positions = given.get("position_ids", columns).cpu().long().expand(ids.shape)
        starts, lengths = (mask != 0).int().argmax(1, keepdim=True), (mask != 0).sum(1, keepdim=True)
        is_real = (starts <= columns) & (columns < starts + lengths)
        first_positions = positions.gather(1, starts)
        is_one_run = (mask == is_real).all() and (positions == first_positions + columns - starts)[is_real].all()
        is_ambiguous = self.may_skip_padding and "position_ids" not in given and starts.any()
        if not (is_one_run and is_real.any()) or is_ambiguous or positions.max() + 1 >= self.position_limit:
            return None
        if self.config.model_type not in _RELATIVE_POSITIONS:
            # Sequences then share only if they start at the same position, so each id carries that.
            ids = ids + (first_positions << 32)
        tree = pack_sequences(ids[is_real].split(lengths.flatten().tolist()))
        rows = torch.full_like(ids, len(tree.tokens)).masked_scatter_(is_real, tree.path_rows)
        return tree, send(rows, given["input_ids"].device)

    def _run(self, tree: Tree, given: dict[str, Any]) -> Any:
        """Run the backbone on the tree, as on a batch of one sequence."""
        ids_and_positions = torch.stack([tree.tokens & 0xFFFFFFFF, tree.positions + (tree.tokens >> 32)])
        ids, positions = send(ids_and_positions[:, None], given["input_ids"].device)
        # With a mask, transformers does not look for packed sequences in the positions.
        inputs = given | {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        inputs |= {name: torch.zeros_like(ids) for name in given if name.endswith("token_type_ids")}
        packed_pass = _PackedPass(tree, self.config._attn_implementation)
        if self.takes_keywords:
            inputs[_IMPLEMENTATION] = packed_pass
        with packed_pass.active(self.config):
            return self.__wrapped__(**inputs | {"use_cache": False, "return_dict": True})


def _flattened(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each option that is set, at any depth."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flattened(value)
        elif value:
            yield str(name), value


def _unpack(states: Tensor, rows: Tensor) -> Tensor:
    """Gather [1, N, hidden] into [batch, length, hidden]. Row N stands for padding, and gives zeros."""
    if states.ndim == 4:  # Gemma 3n has several streams
        return torch.stack([_unpack(stream, rows) for stream in states])
    # On a GPU, an embedding's gradient is summed in a fixed order, unlike that of `index_select`.
    return F.embedding(rows.to(states.device), F.pad(states[0], (0, 0, 0, 1)), padding_idx=states.shape[1])


class _NoCache:
    """Stands where transformers would return a cache that nobody asked for, so that using it is an error."""


# ---- Attention ----

_active_pass = ContextVar["_PackedPass | None"]("active_pass", default=None)


class _PackedPass:
    """A tree on its way through a model. It is among each layer's arguments, as a keyword or inside the mask."""

    def __init__(self, tree: Tree, usual_implementation: str) -> None:
        self.tree_on = functools.cache(tree.to)  # a model may be spread over devices
        self.applies_softcap = usual_implementation != "sdpa"  # transformers' SDPA leaves a soft cap out

    @contextmanager
    def active(self, config: Any) -> Iterator[None]:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(_IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(_IMPLEMENTATION, _TreeMask)
        usual, config._attn_implementation_internal = config._attn_implementation_internal, _IMPLEMENTATION
        token = _active_pass.set(self)
        try:
            yield
        finally:
            _active_pass.reset(token)
            config._attn_implementation_internal = usual


class _TreeMask:
    """Takes the place of a layer's attention mask, which is where some models alone state their window."""

    def __init__(self, *_: Any, local_size: int | None = None, **__: Any) -> None:
        self.packed_pass, self.window = _active_pass.get(), local_size


class _AttentionForward:
    """Stands for an attention module's `forward`.

    A checkpointed layer calls it again in the backward pass, so it must find its tree among its arguments.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.__wrapped__ = module, module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        in_masks = [value.packed_pass for value in (*args, *kwargs.values()) if isinstance(value, _TreeMask)]
        packed_pass = kwargs.pop(_IMPLEMENTATION, in_masks[0] if in_masks else None)
        if packed_pass is not None:
            with packed_pass.active(self.module.config):
                return self.__wrapped__(*args, **kwargs)
        if self.module.config._attn_implementation == _IMPLEMENTATION:
            raise ValueError(f"share_prompts cannot run {type(self.module).__name__}, which its tree does not reach")
        return self.__wrapped__(*args, **kwargs)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **options: Any) -> tuple[Tensor, None]:
    """Attend over the active tree. transformers gives [1, heads, N, D], and takes [1, N, heads, D]."""
    packed_pass, mask = _active_pass.get(), options.pop("attention_mask", mask)
    assert packed_pass
    unused = "position_ids", "cache_position", "token_type_ids"
    unknown = [name for name, value in options.items() if isinstance(value, Tensor) and not name.endswith(unused)]
    if unknown or options.get("dropout"):
        part = unknown[0] if unknown else "dropout"
        raise ValueError(f"share_prompts cannot run {type(module).__name__}, whose attention takes {part}")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    head_dim, value_dim = q.shape[2], v.shape[2]
    out = tree_attention(
        q,
        k,
        v if value_dim == head_dim else F.pad(v, (0, head_dim - value_dim)),  # as in multi-head latent attention
        packed_pass.tree_on(q.device),
        scale=options.get("scaling"),
        window=mask.window if isinstance(mask, _TreeMask) else options.get("sliding_window"),
        softcap=options.get("softcap") if packed_pass.applies_softcap else None,
        backend="auto" if head_dim <= MAX_HEAD_DIM else "torch",
    )
    return out[None, :, :, :value_dim], None
