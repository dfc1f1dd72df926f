"""MetricX-24 (Juraska et al., 2024): an mT5 whose first logit for one token is an error score from 0 to 25."""

from collections.abc import Sequence

import torch

from cplcore.corpus.corpus import Sentence
from cplcore.metrics.base import ByName
from cplcore.metrics.pretrained import TOKENIZER_FILES, TransformerMetric, model_folder, padded_batches
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import read_json_object
from cplcore.settings import MetricSettings

SCORE_TOKEN = 250089  # <extra_id_10>
WORST_SCORE = 25
MAX_TOKENS = 1536
TOKENIZER = "google/mt5-xl"  # the published checkpoints come without one


class MetricX(TransformerMetric):
    architecture = "MT5ForConditionalGeneration"
    higher_is_better = False
    needs_source = True
    scale = 1.0
    tallies = ("over-long",)

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        super().__init__(name, settings, ranks)
        self.needs_reference = name != "metricx-qe"
        config = read_json_object(self.folder / "config.json")
        if config.get("model_type") != "mt5" or config.get("vocab_size", 0) <= SCORE_TOKEN:
            raise UserError(f"{name} needs an mT5 model with mT5's vocabulary; {self.model_name} is none")
        folder = self.folder
        if not any((folder / file).is_file() for file in ("spiece.model", "tokenizer.json")):
            step = "copy DIR's spiece.model and tokenizer_config.json into the folder of the MetricX model"
            folder = model_folder(TOKENIZER, TOKENIZER_FILES, "spiece.model", step)
        self._tokenizer = self.read_tokenizer(folder)

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        texts = [
            f"source: {sentence.src} candidate: {output}" + f" reference: {sentence.ref or ''}" * self.needs_reference
            for sentence, output in zip(sentences, outputs, strict=True)
        ]
        distinct = list(dict.fromkeys(texts))  # so that equal candidates tie exactly
        whole = self._tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"]
        # The model reads no end-of-text token, though its limit counts one.
        inputs, found = [tokens[: MAX_TOKENS - 1] for tokens in whole], {}
        for batch, ids, mask in padded_batches(inputs, 0, self.device):
            logits = self.model(ids, mask, decoder_input_ids=torch.zeros_like(ids[:, :1]), use_cache=False).logits
            for n, score in zip(batch, logits[:, 0, SCORE_TOKEN].clamp(0, WORST_SCORE).tolist(), strict=True):
                found[distinct[n]] = [score, 1, len(whole[n]) >= MAX_TOKENS]
        return [found[text] for text in texts]

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        errors = self.statistics(sentences, outputs)[:, 0]
        return {self.name: (1 - errors / WORST_SCORE).tolist()}
