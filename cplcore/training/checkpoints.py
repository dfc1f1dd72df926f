"""Checkpoints through torch.distributed.checkpoint, which resumes on any number of ranks.

Its usual format pickles, so they are in its safetensors one. That has no checksums, which state.json adds.
"""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from cplcore import legacy
from cplcore.model.tensors import SHARD_BYTES
from cplcore.runtime.errors import UserError, log, progress_log
from cplcore.runtime.files import digest, file_digest, remove_ours, write_json
from cplcore.runtime.progress import progress_bar
from cplcore.runtime.text import read_json_object
from cplcore.training.parallel import Sharded
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer

STATE_FILE = "state.json"
_FILES = STATE_FILE, "shard-?????-model-*.safetensors", legacy.CHECKPOINT_TENSOR_FILES
KEPT = 2  # so that a damaged newest one still leaves one to resume from


@dataclass
class TrainState:
    step: int = 0
    best_loss: float | None = None  # or what stands for it: a validation metric, with the sign of a loss
    best_step: int | None = None
    validations_since_best: int = 0


def _damage(folder: Path) -> str | None:
    try:
        state = read_json_object(folder / STATE_FILE)
        if state.pop("digest", None) != digest(state):
            return f"{STATE_FILE} does not match its checksum"
        for name, expected in state["files"].items():
            if file_digest(folder / name) != expected:
                return f"{name} does not match its checksum"
    except (UserError, OSError) as error:
        return str(error)
    return None


@contextmanager
def _naming_failures(action: str, folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"cannot {action} {folder}: {getattr(cause, 'strerror', None) or cause}") from None


class Checkpoints:
    def __init__(self, out: Path, trainer: Trainer) -> None:
        self.folder, self.trainer, self.ranks = out / "checkpoints", trainer, trainer.ranks

    def _saved(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trainer.packed_pass.network.named_parameters():
            if weight.requires_grad:
                yield name, weight.detach()
                for moment in ("exp_avg", "exp_avg_sq"):
                    yield f"{name}:{moment}", self.trainer.optimizer.state[weight][moment]

    def _require_shared(self, folder: Path) -> None:
        if not all(self.ranks.gather(folder.is_dir())):
            raise UserError(f"{folder} is not visible on every node; put --out on a shared file system")

    def _write(self, folder: Path, by_all_ranks: bool) -> None:
        tensors = dict(self._tensors())
        ends = accumulate(tensor.nbytes for tensor in tensors.values())
        file_of = {name: 1 + end // SHARD_BYTES for name, end in zip(tensors, ends, strict=True)}
        writer = dcp.HuggingFaceStorageWriter(str(folder), file_of, save_distributed=True)
        with _naming_failures("write", folder):
            dcp.save(tensors, storage_writer=writer, process_group=self.ranks.cpu_group, no_dist=not by_all_ranks)

    def save(self, progress: TrainState) -> None:
        def describe(folder: Path) -> None:
            state = {"progress": asdict(progress), "files": {file.name: file_digest(file) for file in folder.iterdir()}}
            write_json(folder / STATE_FILE, state | {"digest": digest(state)})

        def prune() -> None:
            for old in self._saved()[KEPT:]:
                remove_ours(old, *_FILES)
            for unfinished in self.folder.glob(".step-*"):  # left by kills
                shutil.rmtree(unfinished)

        with self.ranks.atomic_folder(self.folder / f"step-{progress.step:08d}") as folder:
            if isinstance(self.trainer.parallel, Sharded):
                self._require_shared(folder)
                self._write(folder, by_all_ranks=True)
            else:
                self.ranks.on_main(lambda: self._write(folder, by_all_ranks=False))
            self.ranks.on_main(lambda: describe(folder))
        self.ranks.on_main(prune)

    def _newest_whole(self) -> Path | None:
        for folder in self._saved():
            if not (damage := _damage(folder)):
                return folder
            # Out of the way, so that it is never the one kept in place of a good one.
            aside = folder.with_name(f"damaged-{folder.name}")
            log.warning("%s is damaged (%s); moved to %s", folder, damage, aside.name)
            remove_ours(aside, *_FILES)
            folder.rename(aside)
        return None

    def restore(self) -> TrainState:
        """Load the newest whole checkpoint, if there is one."""
        folder = self.ranks.on_main(self._newest_whole)
        if folder is None:
            return TrainState()
        self._require_shared(folder)
        progress = TrainState(**read_json_object(folder / STATE_FILE)["progress"])
        for weight in self.trainer.parallel.parameters:
            self.trainer.optimizer.state[weight] = {
                "step": torch.tensor(float(progress.step), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        reader, tensors = dcp.HuggingFaceStorageReader(str(folder)), dict(self._tensors())
        head = legacy.take_unsaved_head(tensors, reader.read_metadata().state_dict_metadata.keys())
        with _naming_failures("read", folder):
            for part in filter(None, (tensors, head)):
                dcp.load(part, storage_reader=reader, no_dist=True)
        progress_log.info("resuming after step %d", progress.step)
        return progress


# ---- DPO's reference: every answer's log-probability before the first step, so no second model is ever held ----

_GROUPS_AT_ONCE = 128  # for each rank, between two meetings


def _stored(path: Path, key: str) -> dict[str, float] | None:
    if not path.is_file():
        return None
    with suppress(UserError):
        stored = read_json_object(path)
        if stored.get("digest") == digest([key, stored.get("logprobs")]):
            return stored["logprobs"]
    log.warning("%s is damaged or of another run, so it is computed again", path)
    return None


def reference_logprobs(trainer: Trainer, plan: Plan, model_key: str, out: Path | None) -> dict[str, float]:
    """By `completion_key`. To be called while the trainer still has the weights that the run starts from."""
    ranks, groups, key = trainer.ranks, plan.groups + plan.validation, digest([model_key, plan.fingerprints])
    path = out and out / "checkpoints" / "reference.json"
    if path and (stored := ranks.on_main(lambda: _stored(path, key))):
        progress_log.info("the reference's log-probabilities were already computed")
        return stored
    own: dict[str, float] = {}
    size = _GROUPS_AT_ONCE * ranks.size
    with progress_bar("reference", len(groups), "sentence", shown=ranks.is_main) as bar:
        for start in range(0, len(groups), size):
            own |= trainer.logprobs(some := groups[start : start + size])
            bar.update(len(some))
    logprobs = {name: value for part in ranks.gather(own) for name, value in part.items()}
    if path:
        ranks.on_main(lambda: write_json(path, {"digest": digest([key, logprobs]), "logprobs": logprobs}))
    return logprobs
