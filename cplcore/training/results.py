"""What a run has trained: its metadata, saving it to a folder, and giving it to its model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from sacrebleu import corpus_chrf

from cplcore.corpus.languages import same_language
from cplcore.decoding.generator import Generator
from cplcore.decoding.outputs import Request
from cplcore.decoding.tasks import LENGTH_ALLOWANCE
from cplcore.method import CONDITIONS
from cplcore.model.adapter import Adapter, copy_adapter
from cplcore.model.export import write_checkpoint
from cplcore.model.metadata import AdapterMetadata
from cplcore.model.model import Model
from cplcore.model.network import Network
from cplcore.model.tensors import full_tensor
from cplcore.prompts.conversations import holds_conversations
from cplcore.runtime.errors import log, without_log
from cplcore.settings import RECORDED_PROMPTING, DecodeSettings, Direction
from cplcore.training.data import TrainingData, load_groups, rows_of
from cplcore.training.examples import Group
from cplcore.training.plan import lora_spec
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer

_SENTENCES = 32
_MOST_CHRF_LOST = 3.0  # about twice the chance difference on so few sentences


def can_use_context(model: Model, groups: Sequence[Group]) -> bool | None:
    """Translate a few of the sentences that have both prompts under each. None where there are no such sentences."""
    by_sentence = defaultdict(list)
    for group in groups:  # a small batch or --shuffle pairs spreads a sentence over several
        by_sentence[group.name].append(group)
    probes = []
    for own in by_sentence.values():
        prompts = sorted((completion.prompt for group in own for completion in group.completions), key=len)
        if len(prompts[0]) < len(prompts[-1]):
            # Both conditions' winners, or the one whose own sample is the reference would lead.
            answers = [group.completions[term.indices[0]].answer for group in own for term in group.examples]
            probes.append((prompts[0], prompts[-1], answers))
    # Those with the least context, such as a document's first, would show nothing.
    probes = sorted(probes, key=lambda probe: len(probe[1]) - len(probe[0]))[len(probes) // 4 :]
    if not (probes := probes[:: max(1, len(probes) // _SENTENCES)][:_SENTENCES]):
        return None
    tokenizer, requests = model.tokenizer, []
    for *prompts, answers in probes:
        limit = max(map(len, answers)) + LENGTH_ALLOWANCE
        for prompt in prompts:
            room = model.config.max_positions - tokenizer.answer_start(prompt)
            requests.append(Request(prompt, min(limit, room), [None], tokenizer.forced_tokens))
    outputs = dict(Generator(model, DecodeSettings()).engine().generate(requests))
    texts = [tokenizer.decode(outputs[number][0].tokens) for number in range(len(requests))]
    wanted = ([tokenizer.decode(answer[:-1].tolist()) for answer in answers] for *_, answers in probes)
    references = list(zip_longest(*wanted))
    sent, ctx = model.ranks.gather([corpus_chrf(texts[side::2], references).score for side in (0, 1)])[0]
    can_use = ctx >= sent - _MOST_CHRF_LOST
    verdict = "it can use context" if can_use else "it cannot use context yet, and will translate without"
    log.info("chrF %.1f under sent and %.1f under ctx, on %d trained sentences: %s", sent, ctx, len(probes), verdict)
    return can_use


def _prompting_to_record(model: Model, wrote_prompts: bool) -> dict[str, Any]:
    if wrote_prompts:
        return model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING)
    # The run only framed its prompts, so the earlier record stands, and the user's settings fill its gaps.
    given = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING, exclude_unset=True)
    earlier = {name: value for name, value in model.recorded_prompting.items() if name != "chat_template"}
    return given | earlier | ({"prompt_file": given["prompt_file"]} if model.settings.prompt_file else {})


def languages_to_record(directions: set[Direction], before: dict[str, Any]) -> dict[str, Any]:
    """Only a side that is the same in all directions, and in what came `before`, where None stands for several."""
    recorded = {}
    for side in Direction._fields if directions else ():
        spellings = [before[side]] if side in before else []
        spellings += sorted({getattr(direction, side) for direction in directions})
        is_one = all(spellings) and all(same_language(own, spellings[0]) for own in spellings)
        recorded[side] = spellings[0] if is_one else None
    return recorded


def languages_before(model: Model, wrote_prompts: bool) -> dict[str, Any]:
    """Those of the model's earlier training. In SFT, the user's take their place."""
    earlier, given = model.recorded_prompting, model.settings.languages
    before = {side: earlier.get(side) for side in Direction._fields if side in earlier or "prompts" in earlier}
    return before | given if wrote_prompts else given | before


class TrainedWeights:
    def __init__(
        self, model: Model, trainer: Trainer, sources: Sequence[TrainingData], plan: Plan, out: Path | None
    ) -> None:
        self.out = out
        self.model, self.network, self.settings = model, trainer.packed_pass.network, trainer.settings
        from_corpus = self.settings.objective == "sft" and not all(map(holds_conversations, map(rows_of, sources)))
        base = model.open_weights().fingerprint if self.settings.lora_rank else None
        prompting = _prompting_to_record(model, from_corpus)
        prompting |= languages_to_record(plan.directions, languages_before(model, from_corpus))
        self.metadata = AdapterMetadata.from_json(prompting, base)
        self._best: Adapter | None = None
        self._context_probes: list[Group] | None = None
        has_context = any(term.kind != "sent" for group in plan.groups for term in group.examples)
        if not model.config.follows_instructions and (has_context or model.learned_context):
            self._context_probes = plan.groups
            if from_corpus and self.settings.condition in CONDITIONS:  # the comparison takes both
                with without_log():
                    both = self.settings.model_copy(update={"condition": None})
                    self._context_probes, _ = load_groups(
                        sources, both, model.prompter, model.ranks, asked=model.settings.languages
                    )

    def _check_context(self) -> None:
        """Of the weights as they are now. With nothing to compare, the model's earlier verdict stands."""
        if self._context_probes is not None:
            with self.model.using_training_network(self.inference_network()):
                verdict = can_use_context(self.model, self._context_probes)
            self.metadata = self.metadata._replace(
                learned_context=self.model.learned_context if verdict is None else verdict
            )

    def _adapter(self) -> Adapter:
        source, spec = self.model.checkpoint, lora_spec(self.model, self.settings)
        chat_files = self.model.adapter.chat_files if self.model.adapter else ()
        return copy_adapter(self.network, spec, source.name, source.revision, self.metadata, chat_files)

    @torch.no_grad()
    def inference_network(self) -> Network:
        """Shards cannot decode, so each rank gets a whole copy of them. Every rank must ask."""
        if self.settings.lora_rank:
            return self.network
        copy = self.network.empty(self.network.config, self.model.dtype).to_empty(device=self.model.ranks.device)
        for (own, _), (trained, _) in zip(copy.checkpoint_layout(), self.network.checkpoint_layout(), strict=True):
            own.copy_(full_tensor(trained))
        copy.kernels = self.network.kernels
        return copy

    def save(self, path: Path) -> None:
        self._check_context()
        ranks = self.model.ranks
        with ranks.atomic_folder(path, keep_others=True) as folder:
            if self.settings.lora_rank:
                ranks.on_main(lambda: self._adapter().write(folder))
            else:
                write_checkpoint(folder, self.network, self.model.tokenizer, torch.float32, ranks, self.metadata)

    def keep_as_best(self) -> None:
        """Without a folder, only for a run that stops early: its model then gets these weights."""
        if self.out:
            self.save(self.out / "best")
        elif self.settings.patience:
            self._check_context()
            self._best = self._adapter()

    def save_result(self) -> None:
        """Save the final weights, if the run has a folder, and give them to the model."""
        out = self.out
        if self._best:
            self.model.use_adapter(self._best)
        elif not out:
            self._check_context()
            self.model.use_adapter(self._adapter())
        elif self.settings.lora_rank:
            self.save(out / "adapter")
            self.model.use_adapter(replace(self._adapter(), name=str(out / "adapter")))
        else:
            self.save(out / "model")
            adopt_result(self.model, out / "model")


def adopt_result(model: Model, folder: Path) -> None:
    """A full fine-tune's shards meet only on disk, so its model goes on from there."""
    if folder.name == "model":
        model.replace_checkpoint(folder)
    else:
        model.use_adapter(folder)
