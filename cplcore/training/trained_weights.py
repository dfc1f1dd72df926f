"""What a run has trained: saved to a folder, and given to its model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cplcore.corpus.formats.segment import Direction
from cplcore.corpus.languages import same_language
from cplcore.model.adapter import Adapter, copy_adapter
from cplcore.seq2seq.source import open_source
from cplcore.model.model import Model
from cplcore.model.network import Network, empty_network
from cplcore.model.saving import write_model
from cplcore.model.source import Notes
from cplcore.model.weights import whole
from cplcore.prompts.conversations import holds_conversations
from cplcore.prompts.settings import CONDITIONS, RECORDED_PROMPTING
from cplcore.runtime.errors import without_log
from cplcore.training.context_check import can_use_context
from cplcore.training.examples import TrainingData, load_groups, rows_of
from cplcore.training.groups import Group
from cplcore.training.plan import Plan, lora_spec
from cplcore.training.trainer import Trainer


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
    def __init__(self, model: Model, trainer: Trainer, sources: Sequence[TrainingData], plan: Plan) -> None:
        self.model, self.network, self.settings = model, trainer.packed_pass.model, trainer.settings
        from_corpus = self.settings.objective == "sft" and not all(map(holds_conversations, map(rows_of, sources)))
        base = model.source.weights.fingerprint if self.settings.lora_rank else None
        prompting = _prompting_to_record(model, from_corpus)
        prompting |= languages_to_record(plan.directions, languages_before(model, from_corpus))
        self.notes = Notes.of(prompting, base)
        self._best: Adapter | None = None
        self._context_probes: list[Group] | None = None
        has_context = any(term.kind != "sent" for group in plan.groups for term in group.terms)
        if not model.source.config.follows_instructions and (has_context or model.learned_context):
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
            with self.model.loaded.as_it_is_trained(self.for_inference()):
                verdict = can_use_context(self.model, self._context_probes)
            self.notes = self.notes._replace(learned_context=self.model.learned_context if verdict is None else verdict)

    def _adapter(self) -> Adapter:
        source, spec = self.model.source, lora_spec(self.model, self.settings)
        chat_files = self.model.adapter.chat_files if self.model.adapter else ()
        return copy_adapter(self.network, spec, source.name, source.revision, self.notes, chat_files)

    @torch.no_grad()
    def for_inference(self) -> Network:
        """Shards cannot decode, so each rank gets a whole copy of them. Every rank must ask."""
        if self.settings.lora_rank:
            return self.network
        copy = empty_network(self.network.config, self.model.loaded.dtype).to_empty(device=self.model.ranks.device)
        for (own, _), (trained, _) in zip(copy.checkpoint_layout(), self.network.checkpoint_layout(), strict=True):
            own.copy_(whole(trained))
        copy.kernels = self.network.kernels
        return copy

    def save(self, path: Path) -> None:
        self._check_context()
        ranks = self.model.ranks
        with ranks.atomic_folder(path, keep_others=True) as folder:
            if self.settings.lora_rank:
                ranks.on_main(lambda: self._adapter().write(folder))
            else:
                write_model(folder, self.network, self.model.tokenizer, torch.float32, ranks, self.notes)

    def keep_as_best(self, out: Path | None) -> None:
        """Without a folder, only for a run that stops early: its model then gets these weights."""
        if out:
            self.save(out / "best")
        elif self.settings.patience:
            self._check_context()
            self._best = self._adapter()

    def hand_over(self, out: Path | None) -> None:
        """At the end of the run."""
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
        model.loaded.change_source(open_source(str(folder)))
    model.use_adapter(folder if folder.name == "adapter" else None)
