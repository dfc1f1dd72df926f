"""An encoder-decoder as the trainer and the engine see it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from cplcore.model.decoder import HEAD
from cplcore.model.lora import Lora, lora_modules, projections
from cplcore.model.network import Projection
from cplcore.model.packing import Completion
from cplcore.seq2seq.batch import TwoSidedBatch
from cplcore.seq2seq.cache import TwoSidedCache
from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.stacks import TwoStacks

HEAD_BIAS = "final_logits_bias"
_SIDES = "encoder", "decoder"


def embedding_names(config: EncoderDecoderConfig) -> dict[str, str]:
    """In a checkpoint: the one for both sides, the encoder's and the decoder's."""
    prefix = "" if config.like_t5 else "model."
    return {"shared": f"{prefix}shared.weight"} | {side: f"{prefix}{side}.embed_tokens.weight" for side in _SIDES}


class EncoderDecoder(TwoStacks):
    def _side_name(self, side: str) -> str:
        return side if self.config.like_t5 else f"model.{side}"

    def layer_name(self, number: int) -> str:
        first = self.config.encoder.layers
        side, number = ("encoder", number) if number < first else ("decoder", number - first)
        return f"{self._side_name(side)}.{'block' if self.config.like_t5 else 'layers'}.{number}"

    def checkpoint_layout(self) -> Iterator[tuple[Tensor, dict[str, int]]]:
        names = embedding_names(self.config)
        tables = {
            names["shared" if self.source_embedding is None else "decoder"]: self.embedding,
            names["encoder"]: self.source_embedding,
            HEAD: self.untied_head,
            HEAD_BIAS: self.logits_bias,
        }
        yield from ((table, {name: len(table)}) for name, table in tables.items() if table is not None)
        prefixes = [*map(self._side_name, _SIDES), *map(self.layer_name, range(len(self.layers)))]
        for prefix, outer in zip(prefixes, [self.encoder_ends, self.decoder_ends, *self.layers], strict=True):
            for path, module in outer.named_modules():
                for leaf, weight in () if isinstance(module, Lora) else module.named_parameters(recurse=False):
                    parts = getattr(module, "parts", {path: len(weight)})
                    yield weight, {f"{prefix}.{part}.{leaf}": rows for part, rows in parts.items()}

    def pack(self, completions: Sequence[Completion], device: torch.device) -> TwoSidedBatch:
        return TwoSidedBatch(completions, device)

    def scored_hidden_states(self, batch: TwoSidedBatch) -> Tensor:
        return self.decode(batch.translations, self.encode(batch.sources)).index_select(0, batch.rows)

    def new_cache(self, rows: int) -> TwoSidedCache:
        return TwoSidedCache(self, rows)

    def useful_flops(self, batch: TwoSidedBatch) -> int:
        """Without the convolutions, which are little beside the projections."""
        config, trains_base = self.config, self.head.requires_grad
        of_translations = {own for layer in self.decoder_layers for own in layer.modules()}
        of_translations -= {layer.cross.keys_and_values for layer in self.decoder_layers}
        multiplications = (2 + trains_base) * self.head.numel() * len(batch.targets)
        for projection, _ in projections(self):
            a_row = (2 + trains_base) * projection.weight.numel()
            if isinstance(lora := projection.lora, Lora):
                a_row += 3 * (lora.a.numel() + lora.rank * sum(own.stop - own.start for own in lora.rows.values()))
            multiplications += a_row * len(
                (batch.translations if projection in of_translations else batch.sources).tokens
            )
        for stack, scores in ((config.encoder, batch.encoder_scores), (config.decoder, batch.own_scores)):
            width = config.mega.shared + config.mega.value if config.mega else 2 * stack.heads * stack.head_size
            multiplications += 0 if stack.windows else 3 * stack.layers * width * scores
        multiplications += (
            3 * batch.cross_scores * sum(own.cross.keys_and_values.out_features for own in self.decoder_layers)
        )
        return 2 * multiplications

    def activations(self, lora_dropout: float) -> int:
        """As if every token went through the decoder, which keeps more, among sequences of the greatest length."""
        config, heads = self.config, self.config.decoder.heads

        def kept(layer: nn.Module) -> int:
            own = [module for module in layer.modules() if isinstance(module, Projection)]
            masked = sum(lora.a.numel() // lora.rank for lora in lora_modules(layer)) if lora_dropout else 0
            return sum(2 * (module.in_features + module.out_features) for module in own) + 2 * masked

        # A bias with a gradient, or dropout, makes attention keep its scores. A convolution keeps its transform.
        layer = kept(self.layers[-1]) + 2 * heads * config.max_positions
        layer += 8 * config.hidden_size * bool(config.mega or config.decoder.windows)
        depth = max(config.encoder.layers, config.decoder.layers)
        return (config.hidden_size if self.activation_checkpointing else layer) * depth + 2 * layer
