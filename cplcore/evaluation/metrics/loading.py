"""A metric from its name, or from a user's function."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from cplcore.evaluation.metrics import METRICS
from cplcore.evaluation.metrics.base import Metric
from cplcore.evaluation.metrics.custom import FunctionMetric
from cplcore.evaluation.settings import MetricSettings
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.files import digest
from cplcore.runtime.ledger import file_digest
from cplcore.runtime.ranks import Ranks

MetricChoice = str | Callable[..., Iterable[float]]


def metric_name(choice: MetricChoice) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def load_metric(choice: MetricChoice, settings: MetricSettings, ranks: Ranks, to_rank: bool = False) -> Metric:
    """Fails at once if the metric cannot be had. Its weights are read only when it first scores."""
    if not isinstance(choice, str):
        if metric_name(choice) in METRICS:  # stored scores go by the name
            raise UserError(f"{metric_name(choice)} is the name of one of our metrics; give your function another")
        return FunctionMetric(metric_name(choice), choice)
    if ":" in choice:
        return FunctionMetric(choice)
    if choice not in METRICS:
        known = f"{', '.join(METRICS)}, or your own as MODULE:FUNCTION"
        if "/" in choice:
            known += f"; for a COMET checkpoint, use the metric comet with --metric-models comet={choice}"
        raise UserError(f"unknown metric {choice!r}{did_you_mean(choice, METRICS)}; known: {known}")
    if to_rank and not METRICS[choice].can_rank:  # now: loading it may ask for models or settings in vain
        raise UserError(f"the metric {choice} is for reporting on a test set, and cannot rank single candidates")
    return resolve_name(f"cplcore.evaluation.metrics.{METRICS[choice].place}")(choice, settings, ranks)


def metric_version(name: str, settings: dict[str, str]) -> dict[str, str]:
    """What tells one version of a user's own metric or local model from the next.

    It is empty where those are not at hand, and stored scores then serve as they are.
    """
    with suppress(UserError):
        if ":" in name:
            return {"code": FunctionMetric(name).signature}
    if "model" in settings and (path := Path(settings["model"])).exists():
        # A COMET checkpoint's settings lie a folder above it.
        files = [path, path.absolute().parent.parent / "hparams.yaml"] if path.is_file() else sorted(path.rglob("*"))
        return {"files": digest([file_digest(file) for file in files if file.is_file() and ".git" not in file.parts])}
    return {}
