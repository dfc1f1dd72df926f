"""A metric from its name, or from a user's function."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from cplcore.corpus.corpus import Sentence
from cplcore.metrics import METRICS
from cplcore.metrics.base import Metric
from cplcore.metrics.custom import FunctionMetric
from cplcore.metrics.mixed import MixedMetric, require_every_direction
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.files import digest, file_digest
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, MetricSettings

MetricChoice = str | Callable[..., Iterable[float]]


def metric_name(choice: MetricChoice) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def _maker(choice: MetricChoice, ranks: Ranks, to_rank: bool) -> tuple[Callable[[MetricSettings], Metric], bool]:
    """What makes the metric, and whether each direction needs one of its own."""
    if not isinstance(choice, str) and metric_name(choice) in METRICS:  # stored scores go by the name
        raise UserError(f"{metric_name(choice)} is the name of one of our metrics; give your function another")
    if not isinstance(choice, str) or ":" in choice:
        function = FunctionMetric(metric_name(choice), None if isinstance(choice, str) else choice)
        return function.with_languages, function.needs_languages
    if choice not in METRICS:
        known = f"{', '.join(METRICS)}, or your own as MODULE:FUNCTION"
        if "/" in choice:
            known += f"; for a COMET checkpoint, use the metric comet with --metric-models comet={choice}"
        raise UserError(f"unknown metric {choice!r}{did_you_mean(choice, METRICS)}; known: {known}")
    if to_rank and not METRICS[choice].can_rank:  # now: loading it may ask for models or settings in vain
        raise UserError(f"the metric {choice} is for reporting on a test set, and cannot rank single candidates")
    kind = resolve_name(f"cplcore.metrics.{METRICS[choice].place}")
    return lambda settings: kind(choice, settings, ranks), METRICS[choice].by_direction


def load_metric(
    choice: MetricChoice,
    settings: MetricSettings,
    ranks: Ranks,
    sentences: Iterable[Sentence] = (),
    to_rank: bool = False,
) -> Metric:
    """For the directions of `sentences`. Fails at once if it cannot be had; weights are read when it first scores."""
    make, by_direction = _maker(choice, ranks, to_rank)
    directions = list(dict.fromkeys(sentence.direction for sentence in sentences)) or [Direction()]

    def in_direction(direction: Direction) -> Metric:
        return make(settings.model_copy(update=direction.languages))

    if not by_direction or len(directions) == 1:
        return in_direction(directions[0])
    metric = MixedMetric(directions, in_direction)
    if to_rank:
        require_every_direction(metric)
    return metric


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
