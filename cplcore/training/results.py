"""A run's trained weights: saving them, giving them to the model, and the metadata that goes with them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from sacrebleu import corpus_chrf

from cplcore.corpus.languages import same_language
from cplcore.decoding.generator import LENGTH_ALLOWANCE, Generator
from cplcore.decoding.scheduler import Request
from cplcore.method import CONDITIONS
from cplcore.model.adapter import Adapter, AdapterMetadata, copy_adapter
from cplcore.model.export import write_checkpoint
from cplcore.model.model import Model
from cplcore.model.network import Network
from cplcore.model.tensors import full_tensor
from cplcore.runtime.errors import log, without_log
from cplcore.settings import RECORDED_PROMPTING, DecodeSettings, Direction, TrainSettings
from cplcore.training.data import TrainingData, load_groups
from cplcore.training.examples import Group
from cplcore.training.plan import lora_spec
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer


class TrainedWeights:
    """The weights that a trainer is changing. All ranks make every call."""

    def __init__(
        self,
        model: Model,
        trainer: Trainer,
        sources: Sequence[TrainingData],
        plan: Plan,
        wrote_prompts: bool,
        out: Path | None,
    ) -> None:
        self.model, self.network, self.settings, self.out = model, trainer.network, trainer.settings, out
        base = model.open_weights().fingerprint if self.settings.lora_rank else None
        self.metadata = AdapterMetadata.from_json(prompting_to_record(model, plan.directions, wrote_prompts), base)
        quantize = "nf4" if model.is_quantized else None
        self.metadata = self.metadata._replace(quantize=quantize, learned_context=model.learned_context)
        self._best: Adapter | None = None
        self._context_probes = _context_probes(model, self.settings, sources, plan, wrote_prompts)

    def keep_as_best(self) -> None:
        """Save the weights to best/. Without a folder, a run that may stop early keeps them in memory."""
        if self.out:
            self._save(self.out / "best")
        elif self.settings.patience:
            self._check_context()
            self._best = self._copy_adapter()

    def save_result(self) -> None:
        """Save the final weights, if the run has a folder, and give them to the model."""
        if self._best:
            self.model.use_adapter(self._best)
        elif not self.out:
            self._check_context()
            self.model.use_adapter(self._copy_adapter())
        elif self.settings.lora_rank:
            self._save(self.out / "adapter")
            self.model.use_adapter(replace(self._copy_adapter(), name=str(self.out / "adapter")))
        else:  # the shards meet only on disk, so the model goes on from there
            self._save(self.out / "model")
            self.model.replace_checkpoint(self.out / "model")

    @torch.no_grad()
    def inference_network(self) -> Network:
        """Return a network that can decode. A sharded one cannot, so then each rank gets a whole copy."""
        if self.settings.lora_rank:
            return self.network
        copy = self.network.empty(self.network.config, self.model.dtype).to_empty(device=self.model.ranks.device)
        for (weight, _), (shard, _) in zip(copy.checkpoint_layout(), self.network.checkpoint_layout(), strict=True):
            weight.copy_(full_tensor(shard))
        copy.kernels = self.network.kernels
        return copy

    def _save(self, path: Path) -> None:
        self._check_context()
        ranks = self.model.ranks
        with ranks.atomic_folder(path, keep_others=True) as folder:
            if self.settings.lora_rank:
                ranks.on_main(lambda: self._copy_adapter().write(folder))
            else:
                write_checkpoint(folder, self.network, self.model.tokenizer, torch.float32, ranks, self.metadata)

    def _copy_adapter(self) -> Adapter:
        model, spec = self.model, lora_spec(self.model, self.settings)
        base = model.checkpoint.name, model.checkpoint.revision
        return copy_adapter(self.network, spec, *base, self.metadata, model.tokenizer_files, model.adapter)

    def _check_context(self) -> None:
        """Note in the metadata whether the current weights can use context."""
        if self._context_probes is not None:
            with self.model.using_training_network(self.inference_network()):
                learned_context = _can_use_context(self.model, self._context_probes)
            self.metadata = self.metadata._replace(learned_context=learned_context)


# ---- The prompts and languages that the result records, so that it is later prompted as it was trained ----


def prompting_to_record(model: Model, directions: set[Direction], wrote_prompts: bool) -> dict[str, Any]:
    """Return the settings to record. If the data brought ready-made prompts, the model's earlier record stands."""
    earlier = model.recorded_prompting
    # None stands for several languages.
    languages = {side: earlier.get(side) for side in Direction._fields if side in earlier or "prompts" in earlier}
    if wrote_prompts:
        recorded = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING)
        languages |= model.settings.languages
    else:  # the user's settings only fill its gaps
        given = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING, exclude_unset=True)
        recorded = given | {name: value for name, value in earlier.items() if name != "chat_template"}
        if model.settings.prompt_file:
            recorded["prompt_file"] = given["prompt_file"]
        languages = model.settings.languages | languages
    if directions:
        for side in Direction._fields:  # a language is recorded only if all training so far had that one
            spellings: list[Any] = [languages[side]] if side in languages else []
            spellings += sorted({getattr(direction, side) for direction in directions})
            is_one = all(spellings) and all(same_language(spelling, spellings[0]) for spelling in spellings)
            recorded[side] = spellings[0] if is_one else None
    return recorded


# ---- Whether an encoder-decoder has learned to use context. One that has not would translate the context too ----

_PROBE_SENTENCES = 32
_MAX_CHRF_LOST = 3.0  # about twice the chance difference on so few sentences


def _context_probes(
    model: Model, settings: TrainSettings, sources: Sequence[TrainingData], plan: Plan, wrote_prompts: bool
) -> list[Group] | None:
    """Return the groups on which to compare the two conditions, or None if the model needs no such check."""
    has_context = any(example.kind != "sent" for group in plan.groups for example in group.examples)
    # A pass stands while training has context: on a few pairs, just trained on, either condition can lead by far.
    if model.config.follows_instructions or has_context == model.learned_context:
        return None
    if settings.is_online or not (wrote_prompts and settings.condition in CONDITIONS):
        return plan.groups
    with without_log():
        both = settings.model_copy(update={"condition": None})
        return load_groups(sources, both, model.prompter, model.ranks, languages=model.settings.languages)[0]


def _can_use_context(model: Model, groups: Sequence[Group]) -> bool:
    """Translate a few sentences under both conditions, and compare. If none has both, the earlier verdict stands."""
    by_sentence = defaultdict(list)
    for group in groups:  # a small batch or --shuffle pairs spreads a sentence over several
        by_sentence[group.name].append(group)
    probes = []
    for parts in by_sentence.values():
        prompts = sorted((completion.prompt for group in parts for completion in group.completions), key=len)
        has_reference = len(parts[0].completions[0].answer)  # in GRPO it may lack one
        if has_reference and len(prompts[0]) < len(prompts[-1]):
            # Both conditions' chosen answers are references, so that neither condition is favoured.
            answers = [group.completions[example.indices[0]].answer for group in parts for example in group.examples]
            probes.append((prompts[0], prompts[-1], answers))
    # Those with the least context, such as a document's first, would show nothing.
    probes = sorted(probes, key=lambda probe: len(probe[1]) - len(probe[0]))[len(probes) // 4 :]
    probes = probes[:: max(1, len(probes) // _PROBE_SENTENCES)][:_PROBE_SENTENCES]
    if not probes:
        return model.learned_context

    tokenizer, requests = model.tokenizer, []
    for *prompts, answers in probes:
        limit = max(map(len, answers)) + LENGTH_ALLOWANCE
        for prompt in prompts:
            positions_left = model.config.max_positions - tokenizer.answer_start(prompt)
            requests.append(Request(prompt, min(limit, positions_left), [None], tokenizer.forced_tokens))
    outputs = dict(Generator(model, DecodeSettings()).engine().generate(requests))
    texts = [tokenizer.decode(outputs[number][0].tokens) for number in range(len(requests))]
    answer_texts = ([tokenizer.decode(answer[:-1].tolist()) for answer in answers] for *_, answers in probes)
    references = list(zip_longest(*answer_texts))
    sent, ctx = model.ranks.gather([corpus_chrf(texts[first::2], references).score for first in (0, 1)])[0]
    can_use = ctx >= sent - _MAX_CHRF_LOST
    verdict = "it can use context" if can_use else "it cannot use context yet, and will translate without"
    log.info("chrF %.1f under sent and %.1f under ctx, on %d trained sentences: %s", sent, ctx, len(probes), verdict)
    return can_use
