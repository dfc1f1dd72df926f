"""DPO's reference: every answer's log-probability before the first step. So no second model is ever held."""

from contextlib import suppress
from pathlib import Path

from cplcore.runtime.errors import UserError, log, progress_log
from cplcore.runtime.files import digest, write_json
from cplcore.runtime.progress import progress_bar
from cplcore.runtime.text import read_json_object
from cplcore.training.plan import Plan
from cplcore.training.trainer import Trainer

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
        ranks.on_main(
            lambda: write_json(path, {"digest": digest([key, logprobs]), "logprobs": logprobs}, guarded=False)
        )
    return logprobs
