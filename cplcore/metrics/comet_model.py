"""Running a COMET model without Lightning's trainer, which would start a process group of its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cplcore.metrics.comet_checkpoint import CometCheckpoint
from cplcore.metrics.pretrained import fitting, length_batches, loading, padded_batches
from cplcore.runtime.cache import make_room
from cplcore.runtime.devices import free_memory
from cplcore.runtime.progress import stopwatch

_ESTIMATOR_ROWS = 1024


class Text(NamedTuple):
    """A segment, after the context that the encoder reads but the pooling leaves out. A separator ends each part."""

    context: tuple[str, ...]
    segment: str


class Triple(NamedTuple):
    mt: Text
    src: Text
    ref: Text | None


class Verdict(NamedTuple):
    score: float
    over_long: bool  # a segment does not fit the encoder
    context_cut: bool


class Embedded(NamedTuple):
    vector: Tensor
    over_long: bool
    context_cut: bool


def _widened(_: object, __: object, outputs: dict[str, Any]) -> dict[str, Any]:
    """The encoder's states in float32, in which the layers are mixed and pooled, and the score is estimated."""
    states = {name: outputs[name].float() for name in ("sentemb", "wordemb")}
    return outputs | states | {"all_layers": [layer.float() for layer in outputs["all_layers"]]}


class CometModel:
    """Its float32 weights stay on the host. To score, a copy goes to the device, with the encoder in any type."""

    def __init__(self, checkpoint: CometCheckpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self._dtype: torch.dtype | None = None  # of the copy, while there is one
        with loading(checkpoint.name), stopwatch.loading():
            self.model = checkpoint.load().cpu()
        self._host_weights = [(weight, weight.data) for weight in self.model.parameters()]
        self.model.encoder.register_forward_hook(_widened)
        self.tokenizer = self.model.encoder.tokenizer
        self.room = self.model.encoder.max_positions - 4  # COMET's 510 tokens, less <s> and </s>

    @property
    def is_parked(self) -> bool:
        return self._dtype is None

    def _unpark(self, dtype: torch.dtype) -> None:
        if self._dtype != dtype:
            self.park()
            with fitting(self.checkpoint.name), stopwatch.loading():
                moved = (weight for weight in self.model.parameters() if weight.device != self.device)
                make_room(dtype.itemsize * sum(weight.numel() for weight in moved))
                self.model.encoder.to(self.device, dtype)
                self.model.to(self.device)
            self._dtype = dtype

    def park(self) -> None:
        was_on_a_gpu, self._dtype = not self.is_parked and self.device.type != "cpu", None
        for weight, on_host in self._host_weights:
            weight.data = on_host
        if was_on_a_gpu:
            with stopwatch.loading():
                self.model.cpu()
                free_memory(self.device)

    def score(self, triples: Sequence[Triple], known: dict[Text, Embedded], dtype: torch.dtype) -> list[Verdict]:
        """Equal triples get equal scores, to the last bit. `known` holds earlier embeddings, and gets the new ones.

        A triple that overflows in 16 bits is scored again in float32.
        """
        distinct = list(dict.fromkeys(triples))
        self._unpark(dtype)
        with fitting(self.checkpoint.name), torch.inference_mode():
            scored = self._by_parts(distinct, known) if self.checkpoint.pools_by_average else self._jointly(distinct)
        overflowed = [triple for triple in distinct if not math.isfinite(scored[triple].score)]
        if overflowed and dtype != torch.float32:
            scored.update(zip(overflowed, self.score(overflowed, {}, torch.float32), strict=True))
        return [scored[triple] for triple in triples]

    def _tokens(self, texts: Sequence[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))
        rows = self.tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"]
        return dict(zip(distinct, rows, strict=True))

    def _embed(self, texts: list[Text]) -> dict[Text, Embedded]:
        # Part by part, as the tokenizer would split them: so we know where the segment starts, whatever it holds.
        tokens = self._tokens([part for text in texts for part in (*text.context, text.segment)])
        first, separator = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        rows, context_lengths, owners, flags = [], [], [], []
        for number, text in enumerate(texts):
            own = tokens[text.segment]
            context = [token for part in text.context for token in (*tokens[part], separator)]
            excess = max(0, len(context) + len(own) - self.room)
            flags.append((len(own) > self.room, bool(context and excess)))
            # An over-long segment is read in windows and pooled over all of them, so that none of it goes unseen.
            for start in range(0, max(1, len(own)), self.room):
                rows.append([first, *context[excess:], *own[start : start + self.room], separator])
                context_lengths.append(len(context[excess:]))
                owners.append(number)

        sums, sizes = torch.zeros(len(texts), self.model.encoder.output_units), torch.zeros(len(texts), 1)
        for batch, ids, mask in padded_batches(rows, self.tokenizer.pad_token_id, self.device):
            layers = self.model.encoder(ids, mask)["all_layers"]
            mix = self.model.layerwise_attention
            states = mix(layers, mask) if mix else layers[self.model.hparams.layer]
            place = torch.arange(ids.shape[1], device=self.device)
            context_ends = torch.tensor([context_lengths[n] for n in batch], device=self.device)
            pooled = mask * ((place == 0) | (place > context_ends[:, None]))
            # As in COMET, a "<pad>" in the text counts as a token but adds nothing.
            weights = pooled * (ids != self.tokenizer.pad_token_id)
            own_rows = torch.tensor([owners[n] for n in batch])
            sums.index_add_(0, own_rows, (states * weights[..., None]).sum(1).cpu())
            sizes.index_add_(0, own_rows, pooled.sum(1, keepdim=True).float().cpu())
        return {text: Embedded(vector, *flag) for text, vector, flag in zip(texts, sums / sizes, flags, strict=True)}

    def _estimate(self, mt: Tensor, src: Tensor, ref: Tensor | None = None) -> Tensor:
        if ref is not None:
            return self.model.estimate(src, mt, ref).score
        return self.model.estimator(torch.cat((mt, src, mt * src, (mt - src).abs()), 1)).view(-1)

    def _by_parts(self, triples: list[Triple], known: dict[Text, Embedded]) -> dict[Triple, Verdict]:
        """A regression model encodes its texts apart, so each distinct one is encoded once."""
        if new := list(dict.fromkeys(text for triple in triples for text in triple if text and text not in known)):
            known |= self._embed(new)
        scored = []
        for start in range(0, len(triples), _ESTIMATOR_ROWS):
            rows = [[known[text] for text in triple if text] for triple in triples[start : start + _ESTIMATOR_ROWS]]
            sides = [torch.stack([e.vector for e in side]).to(self.device) for side in zip(*rows, strict=True)]
            for score, row in zip(self._estimate(*sides).tolist(), rows, strict=True):
                scored.append(Verdict(score, any(e.over_long for e in row), any(e.context_cut for e in row)))
        return dict(zip(triples, scored, strict=True))

    def _jointly(self, triples: list[Triple]) -> dict[Triple, Verdict]:
        """Any other model, through its own `predict_step`. It cuts what is too long, which we count."""
        sides = ("mt", "src", "ref") if self.checkpoint.reads_source else ("mt", "ref")
        samples = [{side: text.segment for side in sides if (text := getattr(triple, side))} for triple in triples]
        tokens = self._tokens([text for sample in samples for text in sample.values()])
        lengths = [[len(tokens[text]) for text in sample.values()] for sample in samples]
        encoder, joined = self.model.encoder, self.checkpoint.kind in ("unified_metric", "xcomet_metric")
        totals = [sum(own) + 2 + encoder.size_separator * (len(own) - 1) for own in lengths]
        scored = {}
        for batch in length_batches(totals, self.device):
            inputs = self.model.prepare_for_inference([samples[n] for n in batch])
            prediction = self.model.predict_step(self.model.transfer_batch_to_device(inputs, self.device, 0))
            for n, score in zip(batch, prediction.scores.tolist(), strict=True):
                over_long = max(lengths[n]) > self.room or (joined and totals[n] > encoder.max_positions)
                scored[triples[n]] = Verdict(score, over_long, False)
        return scored
