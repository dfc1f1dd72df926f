"""What a run has trained: saved to a folder, and given to its model."""

from dataclasses import replace
from pathlib import Path

import torch

from cplcore.model.adapter import Adapter, copy_adapter
from cplcore.model.decoder import Decoder
from cplcore.model.model import Model
from cplcore.model.notes import Notes
from cplcore.model.saving import write_model
from cplcore.model.source import ModelSource
from cplcore.prompts.settings import RECORDED_PROMPTING
from cplcore.training.plan import lora_spec
from cplcore.training.settings import TrainSettings


class Result:
    def __init__(self, model: Model, decoder: Decoder, settings: TrainSettings, wrote_prompts: bool) -> None:
        self.model, self.decoder, self.settings = model, decoder, settings
        prompting = model.prompting.model_dump(mode="json", include=RECORDED_PROMPTING, exclude_unset=not wrote_prompts)
        if not wrote_prompts:  # it only framed them, so the record stands, and the user's settings fill its gaps
            prompting |= {name: own for name, own in model.recorded_prompting.items() if name != "chat_template"}
        self.notes = Notes(prompting, model.source.weights.fingerprint if settings.lora_rank else None)

    def _adapter(self) -> Adapter:
        source = self.model.source
        return copy_adapter(
            self.decoder, lora_spec(self.model, self.settings), source.name, source.revision, self.notes
        )

    def save(self, path: Path) -> None:
        ranks = self.model.ranks
        with ranks.atomic_folder(path, keep_others=True) as folder:
            if self.settings.lora_rank:
                ranks.on_main(lambda: self._adapter().write(folder))
            else:
                write_model(folder, self.decoder, self.model.tokenizer, torch.float32, ranks)
                ranks.on_main(lambda: self.notes.write(folder))

    def hand_over(self, out: Path | None) -> None:
        if out:
            self.save(out / ("adapter" if self.settings.lora_rank else "model"))
        if self.settings.lora_rank:
            self.model.use_adapter(replace(self._adapter(), name=str(out / "adapter")) if out else self._adapter())
        elif out:
            adopt_result(self.model, out / "model")


def adopt_result(model: Model, folder: Path) -> None:
    """A full fine-tune's shards meet only on disk, so its model goes on from there."""
    if folder.name == "model":
        model.residence.unload()
        model.residence.source = ModelSource(str(folder))
    model.use_adapter(folder if folder.name == "adapter" else None)
