"""What a run resumes from: its checkpoints, and DPO's reference log-probabilities.

torch.distributed.checkpoint lets a run resume on any number of ranks. Its default format is a pickle, so we use its
safetensors format. That has no checksums, which state.json adds.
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

_STATE_FILE = "state.json"
_FILES = _STATE_FILE, "shard-?????-model-*.safetensors", legacy.CHECKPOINT_TENSOR_FILES
_CHECKPOINTS_KEPT = 2  # so that a run can still resume if the newest is damaged


@dataclass
class TrainState:
    """How far a run has come. Checkpoints store these fields by name."""

    step: int = 0
    best_loss: float | None = None  # or a validation metric, with the sign of a loss
    best_step: int | None = None
    validations_since_best: int = 0


class Checkpoints:
    """Saves and restores the trained weights, AdamW's moments and the `TrainState`. All ranks make every call."""

    def __init__(self, out: Path, trainer: Trainer) -> None:
        self.folder, self.trainer, self.ranks = out / "checkpoints", trainer, trainer.ranks

    def save(self, state: TrainState) -> None:
        with self.ranks.atomic_folder(self.folder / f"step-{state.step:08d}") as folder:
            if isinstance(self.trainer.parallel, Sharded):
                self._require_visible_to_all(folder)
                self._write_tensors(folder, by_all_ranks=True)
            else:
                self.ranks.on_main(lambda: self._write_tensors(folder, by_all_ranks=False))
            self.ranks.on_main(lambda: _write_state(folder, state))
        self.ranks.on_main(self._prune)

    def restore(self) -> TrainState:
        """Load the newest undamaged checkpoint, if there is one."""
        folder = self.ranks.on_main(self._newest_undamaged)
        if folder is None:
            return TrainState()
        self._require_visible_to_all(folder)
        state = TrainState(**read_json_object(folder / _STATE_FILE)["progress"])
        for weight in self.trainer.parallel.parameters:
            self.trainer.optimizer.state[weight] = {
                "step": torch.tensor(float(state.step), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        reader, tensors = dcp.HuggingFaceStorageReader(str(folder)), dict(self._named_tensors())
        head = legacy.take_unsaved_head(tensors, reader.read_metadata().state_dict_metadata.keys())
        with _as_user_error("read", folder):
            for part in filter(None, (tensors, head)):
                dcp.load(part, storage_reader=reader, no_dist=True)
        progress_log.info("resuming after step %d", state.step)
        return state

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trainer.network.named_parameters():
            if weight.requires_grad:
                yield name, weight.detach()
                for moment in ("exp_avg", "exp_avg_sq"):
                    yield f"{name}:{moment}", self.trainer.optimizer.state[weight][moment]

    def _write_tensors(self, folder: Path, by_all_ranks: bool) -> None:
        tensors = dict(self._named_tensors())
        ends = accumulate(tensor.nbytes for tensor in tensors.values())
        file_numbers = {name: 1 + end // SHARD_BYTES for name, end in zip(tensors, ends, strict=True)}
        writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
        with _as_user_error("write", folder):
            dcp.save(tensors, storage_writer=writer, process_group=self.ranks.cpu_group, no_dist=not by_all_ranks)

    def _require_visible_to_all(self, folder: Path) -> None:
        if not all(self.ranks.gather(folder.is_dir())):
            raise UserError(f"{folder} is not visible on every node; put --out on a shared file system")

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True)

    def _prune(self) -> None:
        for old in self._newest_first()[_CHECKPOINTS_KEPT:]:
            remove_ours(old, *_FILES)
        for unfinished in self.folder.glob(".step-*"):  # left by a process that was killed
            shutil.rmtree(unfinished)

    def _newest_undamaged(self) -> Path | None:
        for folder in self._newest_first():
            if not (damage := _find_damage(folder)):
                return folder
            aside = folder.with_name(f"damaged-{folder.name}")  # or pruning might keep it in place of a good one
            log.warning("%s is damaged (%s); moved to %s", folder, damage, aside.name)
            remove_ours(aside, *_FILES)
            folder.rename(aside)
        return None


def _write_state(folder: Path, state: TrainState) -> None:
    stored = {"progress": asdict(state), "files": {file.name: file_digest(file) for file in folder.iterdir()}}
    write_json(folder / _STATE_FILE, stored | {"digest": digest(stored)})


def _find_damage(folder: Path) -> str | None:
    try:
        stored = read_json_object(folder / _STATE_FILE)
        if stored.pop("digest", None) != digest(stored):
            return f"{_STATE_FILE} does not match its checksum"
        for name, expected in stored["files"].items():
            if file_digest(folder / name) != expected:
                return f"{name} does not match its checksum"
    except (UserError, OSError) as error:
        return str(error)
    return None


@contextmanager
def _as_user_error(action: str, folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"cannot {action} {folder}: {getattr(cause, 'strerror', None) or cause}") from None


# ---- DPO's reference: every answer's log-probability before the first step, so no second model is ever held ----

_GROUPS_PER_RANK = 128  # in each chunk


def reference_logprobs(trainer: Trainer, plan: Plan, model_key: str, out: Path | None) -> dict[str, float]:
    """Return each answer's log-probability, by `completion_key`. The trainer must still have its starting weights."""
    ranks, groups, key = trainer.ranks, plan.groups + plan.validation, digest([model_key, plan.fingerprints])
    path = out and out / "checkpoints" / "reference.json"
    if path and (stored := ranks.on_main(lambda: _read_reference(path, key))):
        progress_log.info("the reference's log-probabilities were already computed")
        return stored
    rank_logprobs: dict[str, float] = {}
    chunk_size = _GROUPS_PER_RANK * ranks.size
    with progress_bar("reference", len(groups), "sentence", shown=ranks.is_main) as bar:
        for start in range(0, len(groups), chunk_size):
            chunk = groups[start : start + chunk_size]
            rank_logprobs |= trainer.logprobs(chunk)
            bar.update(len(chunk))
    logprobs = {name: value for part in ranks.gather(rank_logprobs) for name, value in part.items()}
    if path:
        ranks.on_main(lambda: write_json(path, {"digest": digest([key, logprobs]), "logprobs": logprobs}))
    return logprobs


def _read_reference(path: Path, key: str) -> dict[str, float] | None:
    if not path.is_file():
        return None
    with suppress(UserError):
        stored = read_json_object(path)
        if stored.get("digest") == digest([key, stored.get("logprobs")]):
            return stored["logprobs"]
    log.warning("%s is damaged or of another run, so it is computed again", path)
    return None
