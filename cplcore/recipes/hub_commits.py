"""The commits behind a stage's hub names. A name stays the same when its branch moves."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from cplcore.cli.download import is_url
from cplcore.metrics import model_slot
from cplcore.model.hub import commit_of, local_folder
from cplcore.recipes.recipe import Stage
from cplcore.runtime.cache import cached
from cplcore.runtime.errors import UserError

_NOT_ON_THE_HUB = ("spacy", "judge")


def _commit(name: str, revision: str | None) -> str:
    return commit_of(name, local_folder(name, ["*config.json", "hparams.yaml"], revision))


def commits_of(stage: Stage) -> dict[str, str]:
    """Of its model, adapter and metrics. One that is not at hand is left out: a finished stage does not need it."""
    options, found = stage.options(), {}
    metrics = [name for name in stage.metrics if model_slot(name) not in _NOT_ON_THE_HUB]
    revisions = dict.fromkeys(options.metric_settings(name).get("model") for name in metrics)
    revisions |= {stage.values.get("adapter"): None, stage.values.get("model"): stage.values.get("revision")}
    for name, revision in revisions.items():
        if name and not (is_url(name) or Path(name).exists()):
            with suppress(UserError):
                found[name] = cached(f"commit of {name}", revision, partial(_commit, name, revision))
    return found


def _files(name: str, commit: str) -> set[tuple[str, str]]:
    tree = HfApi().list_repo_tree("/".join(Path(name).parts[:2]), revision=commit, recursive=True)
    return {(file.path, file.blob_id) for file in tree if isinstance(file, RepoFile) and not file.path.endswith(".md")}


def has_moved(name: str, then: str, now: str) -> bool:
    """A new model card is no reason to train again."""
    try:
        return then != now and _files(name, then) != _files(name, now)
    except Exception:  # offline, or the old commit is gone. The type depends on the hub's HTTP library
        return True
