"""An encoder-decoder: its embeddings and positions, its packed pass for training, and its KV cache for decoding.

The attribute names that lead to a parameter are keys in users' checkpoints, so they must keep their spelling.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cpl_kernels.attention import send
from cpl_kernels.decode import SlotTable
from cplcore.model.decoder import HEAD
from cplcore.model.lora import Lora, lora_modules, projections
from cplcore.model.network import KVCache, Network, Projection, Slots
from cplcore.model.packing import Completion
from cplcore.prompts.tokens import Tokens
from cplcore.runtime.devices import to_device
from cplcore.seq2seq.config import SIDES, EncoderDecoderConfig, InnerDropout, Stack
from cplcore.seq2seq.layers import LayerInputs, Seq2SeqLayer, named_norm
from cplcore.seq2seq.packing import AttentionBlocks, Seq2SeqBatch, Sequences, StackInputs, pack_sources
from cplcore.seq2seq.prompts import split_prompt

HEAD_BIAS = "final_logits_bias"  # its name in a checkpoint


def embedding_names(config: EncoderDecoderConfig) -> dict[str, str]:
    """Return the checkpoint names of the shared embedding, the encoder's and the decoder's."""
    prefix = "" if config.like_t5 else "model."
    return {"shared": f"{prefix}shared.weight"} | {side: f"{prefix}{side}.embed_tokens.weight" for side in SIDES}


def _named_table(name: str, rows: int, size: int) -> nn.Linear:
    table = nn.Linear(size, rows, bias=False)  # nn.Embedding's first draw is slow to import on the meta device
    table.parts = {name: rows}  # type: ignore[assignment]
    return table


def _relative_buckets(offsets: Tensor, count: int, max_distance: int, causal: bool) -> Tensor:
    """Return T5's bucket for each offset. Half of them hold one distance each, and the others grow geometrically."""
    count, distances = (count, (-offsets).clamp(min=0)) if causal else (count // 2, offsets.abs())
    exact = count // 2
    far = exact + ((distances / exact).log() / math.log(max_distance / exact) * (count - exact)).long()
    buckets = distances.where(distances < exact, far.clamp(max=count - 1))
    return buckets if causal else buckets + count * (offsets > 0)  # an encoder has a second set for later keys


class PositionsAndNorms(nn.Module):
    """What the encoder or the decoder has besides its layers: positions, a norm before them, and a norm after them."""

    def __init__(self, config: EncoderDecoderConfig, stack: Stack, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        if config.positions == "learned":
            rows = config.first_position + config.max_positions
            self.table = _named_table("embed_positions", rows, config.hidden_size)
        elif config.positions == "buckets":
            name = "block.0.layer.0.SelfAttention.relative_attention_bias"
            self.table = _named_table(name, config.buckets, stack.heads)
        self.first_norm = named_norm(config, "layernorm_embedding") if config.embedding_norm else nn.Identity()
        last_name = "final_layer_norm" if config.like_t5 else "layer_norm"
        self.last_norm = named_norm(config, last_name) if config.pre_norm else nn.Identity()

    def add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        config, positions = self.config, positions + self.config.first_position
        if config.positions == "learned":
            # Clamped, because a finished sequence keeps stepping, maybe beyond the last position.
            return x + F.embedding(positions.clamp(max=len(self.table.weight) - 1), self.table.weight)
        if config.positions in ("waves", "fairseq_waves"):
            return x + self._sinusoidal(positions).to(x.dtype)
        return x

    def _sinusoidal(self, positions: Tensor) -> Tensor:
        half = self.config.hidden_size // 2
        steps = half - 1 if self.config.positions == "fairseq_waves" else half
        angles = positions[:, None] * (torch.arange(half, device=positions.device) * -(math.log(1e4) / steps)).exp()
        return torch.cat([angles.sin(), angles.cos()], 1)

    def add_relative_bias(self, blocks: AttentionBlocks) -> AttentionBlocks:
        """Add T5's bias, which all the layers of a stack share."""
        if self.config.positions != "buckets":
            return blocks
        # On the host, whose logarithm rounds the same whatever the device.
        offsets = torch.arange(-blocks.max_offset, blocks.max_offset + 1)
        buckets = _relative_buckets(offsets, self.config.buckets, self.config.farthest_bucket, self.causal)
        return blocks.with_relative_bias(F.embedding(send(buckets, self.table.weight.device), self.table.weight))


class EncoderDecoder(Network):
    config: EncoderDecoderConfig
    logits_bias: Tensor | None

    def __init__(self, config: EncoderDecoderConfig) -> None:
        super().__init__(config)
        shape = config.vocab_size, config.hidden_size
        self.embedding = nn.Parameter(torch.empty(shape))
        self.source_embedding = nn.Parameter(torch.empty(shape)) if config.own_source_embedding else None
        self.untied_head = None if config.tie_word_embeddings else nn.Parameter(torch.empty(shape))
        self.register_buffer("logits_bias", torch.empty(1, config.vocab_size) if config.has_head_bias else None)
        self.encoder_ends = PositionsAndNorms(config, config.encoder, causal=False)
        self.decoder_ends = PositionsAndNorms(config, config.decoder, causal=True)
        encoder = [Seq2SeqLayer(config, index, is_decoder=False) for index in range(config.encoder.layers)]
        decoder = [Seq2SeqLayer(config, index, is_decoder=True) for index in range(config.decoder.layers)]
        self.layers = nn.ModuleList(encoder + decoder)

    @property
    def head_bias(self) -> Tensor | None:
        return None if self.logits_bias is None else self.logits_bias[0].to(self.head.dtype)

    def table_names(self) -> dict[str, str]:
        names = {side: name.removesuffix(".weight") for side, name in embedding_names(self.config).items()}
        shared = {} if self.config.own_source_embedding else {names["shared"]: "embedding"}
        return shared | {names["encoder"]: "source_embedding", names["decoder"]: "embedding", "lm_head": "untied_head"}

    def set_tables(self, tables: dict[str, nn.Parameter | None]) -> None:
        super().set_tables(tables)
        self.config = replace(self.config, own_source_embedding=self.source_embedding is not None)
        if self.logits_bias is not None:
            self.logits_bias = F.pad(self.logits_bias, (0, len(self.head) - self.logits_bias.shape[1]))

    def aliases(self) -> dict[str, Tensor]:
        """Except in T5, an untied head also unties the encoder's and the decoder's embedding from the shared one."""
        if self.untied_head is None or self.source_embedding is not None or self.config.like_t5:
            return {}
        return {embedding_names(self.config)[side]: self.embedding for side in SIDES}

    @property
    def decoder_layers(self) -> list[Any]:
        return list(self.layers)[self.config.encoder.layers :]

    def encode(self, rows: StackInputs) -> Tensor:
        return self._run_stack("encoder", rows, None, ())

    def decode(self, rows: StackInputs, encoded: Tensor | None = None, caches: Sequence[Tensor] = ()) -> Tensor:
        """Run the decoder on the encoder's output, or else on the keys and values in each layer's cache."""
        return self._run_stack("decoder", rows, encoded, caches)

    def _run_stack(self, side: str, rows: StackInputs, encoded: Tensor | None, caches: Sequence[Tensor]) -> Tensor:
        if side == "encoder":
            table, stack = "source_embedding", self.encoder_ends
            layers = list(self.layers)[: self.config.encoder.layers]
        else:
            table, stack, layers = "embedding", self.decoder_ends, self.decoder_layers
        rates = self.config.inner_dropout if self.dropout else InnerDropout()
        blocks = stack.add_relative_bias(rows.self_attention)
        inputs = LayerInputs(self.kernels, self.dropout, rates, blocks, rows.cross_attention, encoded, rows.new_slots)
        x = stack.add_positions(self.embed(rows.tokens, table) * self.config.embedding_scale, rows.positions)
        x = F.dropout(stack.first_norm(x), self.dropout)
        for index, layer in enumerate(layers):
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, inputs, use_reentrant=False, preserve_rng_state=bool(self.dropout))
            else:
                x = layer(x, inputs._replace(cache=caches[index]) if caches else inputs)
        return F.dropout(stack.last_norm(x), rates.final)

    # ---- The packed pass, and decoding ----

    def pack(self, completions: Sequence[Completion], device: torch.device) -> Seq2SeqBatch:
        return Seq2SeqBatch(completions, device)

    def scored_hidden_states(self, batch: Seq2SeqBatch) -> Tensor:
        return self.decode(batch.decoder_inputs, self.encode(batch.encoder_inputs)).index_select(0, batch.rows)

    def new_cache(self, slots: int) -> "Seq2SeqKVCache":
        return Seq2SeqKVCache(self, slots)

    def useful_flops(self, batch: Seq2SeqBatch) -> int:
        """Count without the convolutions, which cost little beside the projections."""
        config, passes = self.config, 3 if self.head.requires_grad else 2  # frozen weights need no gradient
        source_projections = [layer.cross.keys_and_values for layer in self.decoder_layers]
        target_modules = {module for layer in self.decoder_layers for module in layer.modules()}
        target_modules -= set(source_projections)
        products = passes * self.head.numel() * len(batch.targets)
        for projection, _ in projections(self):
            per_row = passes * projection.weight.numel()
            if isinstance(lora := projection.lora, Lora):
                per_row += 3 * (
                    lora.a.numel() + lora.rank * sum(part.stop - part.start for part in lora.slices.values())
                )
            rows = batch.decoder_inputs if projection in target_modules else batch.encoder_inputs
            products += per_row * len(rows.tokens)
        for stack, scores in ((config.encoder, batch.encoder_scores), (config.decoder, batch.decoder_scores)):
            if not stack.windows:
                width = config.mega.shared + config.mega.value if config.mega else 2 * stack.heads * stack.head_size
                products += 3 * stack.layers * width * scores
        products += 3 * batch.cross_scores * sum(projection.out_features for projection in source_projections)
        return 2 * products

    def activations(self, lora_dropout: float) -> int:
        """Count as if every token went through the decoder, which keeps more, in sequences of the greatest length."""
        config, layer = self.config, self.layers[-1]
        linears = [module for module in layer.modules() if isinstance(module, Projection)]
        per_layer = sum(2 * (linear.in_features + linear.out_features) for linear in linears)
        if lora_dropout:
            per_layer += 2 * sum(lora.a.numel() // lora.rank for lora in lora_modules(layer))
        per_layer += 2 * config.decoder.heads * config.max_positions  # with dropout or a trained bias, scores are kept
        if config.mega or config.decoder.windows:
            per_layer += 8 * config.hidden_size  # a convolution keeps its Fourier transform
        depth = max(config.encoder.layers, config.decoder.layers)
        return (config.hidden_size if self.activation_checkpointing else per_layer) * depth + 2 * per_layer

    # ---- Names in a checkpoint ----

    def _side_name(self, side: str) -> str:
        return side if self.config.like_t5 else f"model.{side}"

    def layer_name(self, index: int) -> str:
        encoder_layers = self.config.encoder.layers
        side, index = ("encoder", index) if index < encoder_layers else ("decoder", index - encoder_layers)
        return f"{self._side_name(side)}.{'block' if self.config.like_t5 else 'layers'}.{index}"

    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        names = embedding_names(self.config)
        tables = {
            names["shared" if self.source_embedding is None else "decoder"]: self.embedding,
            names["encoder"]: self.source_embedding,
            HEAD: self.untied_head,
            HEAD_BIAS: self.logits_bias,
        }
        yield from ((table, {name: len(table)}) for name, table in tables.items() if table is not None)
        prefixes = [*map(self._side_name, SIDES), *map(self.layer_name, range(len(self.layers)))]
        for prefix, parent in zip(prefixes, [self.encoder_ends, self.decoder_ends, *self.layers], strict=True):
            for path, module in parent.named_modules():
                if isinstance(module, Lora):
                    continue
                for leaf, weight in module.named_parameters(recurse=False):
                    parts = getattr(module, "parts", {path: len(weight)})
                    yield weight, {f"{prefix}.{part}.{leaf}": rows for part, rows in parts.items()}


class Seq2SeqKVCache(KVCache):
    """A prompt's KV slots follow its tokens (see `split_prompt`): one for the source's length, the source, the prefix.

    The source's slots hold each decoder layer's cross-attention keys and values, for all of the prompt's sequences.
    """

    def __init__(self, network: EncoderDecoder, slots: int) -> None:
        super().__init__(network, slots)
        self.network, self._like = network, self.layers[0]
        self._source_lengths = np.zeros(slots, np.int64)  # at each prompt's first slot

    def prefill(self, prompts: Sequence[Tokens], slots: Sequence[Slots]) -> None:
        network, device = self.network, self._like.device
        sources, prefixes = zip(*map(split_prompt, prompts), strict=True)
        encoder_inputs, source_sequences = pack_sources(sources, self._like)
        self._source_lengths[[indices[0] for indices in slots]] = source_sequences.lengths
        by_side = [np.split(indices[1:], [len(source)]) for indices, source in zip(slots, sources, strict=True)]
        source_slots, prefix_slots = map(np.concatenate, zip(*by_side, strict=True))

        encoded, new_slots = network.encode(encoder_inputs), to_device(source_slots, device)
        for layer, cache in zip(network.decoder_layers, self.layers, strict=True):
            kv = layer.cross.source_kv(encoded, network.kernels)
            cache[:, : kv.shape[1]].index_copy_(0, new_slots, kv)

        with_prefix = np.flatnonzero(list(map(len, prefixes)))
        if len(with_prefix):
            tokens = to_device(np.concatenate(prefixes), device)
            positions = np.concatenate([np.arange(len(prefix)) for prefix in prefixes])
            queries = Sequences.contiguous([len(prefixes[index]) for index in with_prefix])
            self_attention = AttentionBlocks.build(queries, queries.map_rows(prefix_slots), self._like, causal=True)
            source_keys = source_sequences.select(with_prefix).map_rows(source_slots)
            cross_attention = AttentionBlocks.build(queries, source_keys, self._like, positions)
            new_slots = to_device(prefix_slots, device)
            rows = StackInputs(tokens, to_device(positions, device), self_attention, cross_attention, new_slots)
            network.decode(rows, caches=self.layers)

    def step(self, tokens: Tensor, table: SlotTable) -> Tensor:
        """Lay the step out on the host, which therefore waits for the device in every step."""
        starts, shared, sequence_indices, sequence_counts, newest = torch.stack(table[1:6]).cpu().numpy()
        slots = table.slots[: int((starts + shared + (newest - shared + 1) * sequence_counts).max())].cpu().numpy()
        source_lengths = self._source_lengths[slots[starts]]
        target_starts = np.minimum(source_lengths + 1, shared)  # a sequence that only pads the batch has no prompt
        positions = newest - target_starts

        # Self-attention reads the shared prefix, and then the sequence's tokens, which `SlotTable` interleaves.
        keys = Sequences.from_ranges(target_starts, positions + 1)
        generated = (keys.rows - shared[:, None]).clip(min=-1)
        interleaved = shared[:, None] + generated * sequence_counts[:, None] + sequence_indices[:, None]
        keys = keys._replace(rows=slots[starts[:, None] + np.where(generated < 0, keys.rows, interleaved)])
        queries = Sequences.contiguous(np.ones_like(sequence_indices))
        self_attention = AttentionBlocks.build(queries, keys, self._like, positions)

        # In cross-attention, all the sequences of a prompt read its source together.
        firsts = np.flatnonzero(sequence_indices == 0)
        queries = Sequences.from_ranges(firsts, sequence_counts[firsts])
        sources = Sequences.from_ranges((starts + (shared > 0))[firsts], source_lengths[firsts].clip(min=1))
        cross_attention = AttentionBlocks.build(queries, sources.map_rows(slots), self._like, positions)

        new_slots = to_device(keys.rows[:, -1], tokens.device)
        rows = StackInputs(tokens, to_device(positions, tokens.device), self_attention, cross_attention, new_slots)
        return self.network.decode(rows, caches=self.layers)
