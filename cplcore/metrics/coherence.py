"""Coherence: the cosine between the embeddings of neighbouring translated sentences."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from cplcore.corpus.corpus import Sentence
from cplcore.metrics.pretrained import TransformerMetric, padded_batches
from cplcore.runtime.errors import require_extra
from cplcore.runtime.ranks import Ranks
from cplcore.settings import MetricSettings


class CoherenceMetric(TransformerMetric):
    """A sentence's score is its cosine with the one before it, so a document's first has none."""

    needs_reference = False
    needs_documents = True
    tallies = ("pairs with an empty side", "over-long")

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        if (self.folder / "modules.json").is_file():
            require_extra(f"the metric {name}", "metrics", "sentence_transformers")
            self._pooling = "sentence-transformers"
        else:
            # Unsupervised SimCSE trains its pooling layer, but is used without it.
            self._pooling = "cls" if "unsup" in self.model_name.rstrip("/").rpartition("/")[2] else "pooler"
            self._tokenizer = self.read_tokenizer(self.folder)
        self.settings = f"|pooling:{self._pooling}"

    def load(self) -> Any:
        if self._pooling == "sentence-transformers":
            from sentence_transformers import SentenceTransformer

            return SentenceTransformer(str(self.folder), device="cpu")
        return super().load()

    def _embed(self, texts: list[str]) -> tuple[torch.Tensor, list[bool]]:
        """The texts' embeddings, and which of them were cut to the encoder's length."""
        if self._pooling == "sentence-transformers":
            tokenizer, limit = self.model.tokenizer, self.model.max_seq_length
            vectors = self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False).cpu()
        else:
            tokenizer, config = self._tokenizer, self.model.config
            # RoBERTa's positions start after its padding id.
            limit = config.max_position_embeddings - (config.pad_token_id + 1) * ("roberta" in config.model_type)
            rows = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
            vectors = torch.empty(len(texts), config.hidden_size)
            for batch, ids, mask in padded_batches(rows, tokenizer.pad_token_id, self.device):
                output = self.model(input_ids=ids, attention_mask=mask)
                pooled = output.last_hidden_state[:, 0] if self._pooling == "cls" else output.pooler_output
                vectors[batch] = pooled.cpu()
        return vectors, [len(row) > limit for row in tokenizer(texts, verbose=False)["input_ids"]]

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        vectors, over_long = self._embed(list(outputs))
        rows = [[0.0, 0, 0, cut] for cut in over_long]
        # A row that is blank on every side is no sentence.
        present = [n for n, s in enumerate(sentences) if f"{s.src}{s.ref or ''}{outputs[n]}".strip()]
        for before, own in pairwise(present):
            if sentences[before].doc == sentences[own].doc and sentences[before].index < sentences[own].index:
                # Two empty outputs have a cosine of 1, which must not pass for coherence.
                empty = not (outputs[before].strip() and outputs[own].strip())
                cosine = 0 if empty else torch.cosine_similarity(vectors[before], vectors[own], 0).item()
                rows[own][:3] = cosine, 1, empty
        return rows
