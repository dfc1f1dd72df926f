"""Load a metric, given by its name or as a user's function, for the directions of a corpus."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import direction_names
from cplcore.metrics import METRICS, UnsupportedDirection, weighted_parts
from cplcore.metrics.base import MeanMetric, Metric, ScoresByName, Statistics
from cplcore.metrics.custom import FunctionMetric
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.files import digest, file_digest
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, MetricSettings

MetricChoice = str | Callable[..., Iterable[float]]


def metric_name(choice: MetricChoice) -> str:
    return choice if isinstance(choice, str) else getattr(choice, "__name__", type(choice).__name__)


def load_metric(
    choice: MetricChoice,
    settings: MetricSettings,
    ranks: Ranks,
    sentences: Iterable[Sentence] = (),
    to_rank: bool = False,
) -> Metric:
    """Return the metric for the directions of `sentences`, or fail at once. It reads weights when it first scores."""
    name = metric_name(choice)
    if isinstance(choice, str) and (parts := weighted_parts(name)):
        sentences = list(sentences)
        return WeightedSum(
            name, [(w, load_metric(part, settings, ranks, sentences, to_rank=True)) for w, part in parts]
        )
    make: Callable[[MetricSettings], Metric]
    if callable(choice) or ":" in name:
        if name in METRICS:  # scores are stored under the name
            raise UserError(f"{name} is the name of one of our metrics; give your function another")
        function = FunctionMetric(name, choice if callable(choice) else None)
        make, multilingual = function.with_languages, not function.needs_languages
    elif spec := METRICS.get(name):
        if to_rank and not spec.can_rank:  # checked first, since loading may ask the user for a model in vain
            raise UserError(f"the metric {name} is for reporting on a test set, and cannot rank single candidates")
        make, multilingual = partial(spec.import_class(), name, ranks=ranks), spec.multilingual
    else:
        known = f"{', '.join(METRICS)}, or your own as MODULE:FUNCTION"
        if "/" in name:
            known += f"; for a COMET checkpoint, use the metric comet with --metric-models comet={name}"
        raise UserError(f"unknown metric {name!r}{did_you_mean(name, METRICS)}; known: {known}")

    def make_for(direction: Direction) -> Metric:
        return make(settings.model_copy(update=direction.languages))

    directions = list(dict.fromkeys(sentence.direction for sentence in sentences)) or [Direction()]
    if multilingual or len(directions) == 1:
        return make_for(directions[0])
    metric = MixedMetric(directions, make_for)
    if to_rank:
        require_every_direction(metric)
    return metric


def require_every_direction(metric: Metric) -> None:
    if metric.left_out:
        direction = next(iter(metric.left_out))
        raise UserError(f"{direction}: {metric.left_out[direction]}")


def metric_version(name: str, settings: dict[str, str]) -> dict[str, str]:
    """Return a hash of a user's metric, a local model or a termbase, so that stored scores do not outlive a change.

    If the files are not at hand, the result is empty, and stored scores are used as they are.
    """
    if parts := weighted_parts(name):
        version: dict[str, str] = {}
        for _, part in parts:
            its_settings = {key.removeprefix(f"{part} "): value for key, value in settings.items()}
            version |= {f"{part} {key}": value for key, value in metric_version(part, its_settings).items()}
        return version
    if "termbase" in settings and (path := Path(settings["termbase"])).is_file():
        return {"files": file_digest(path)}
    if ":" in name:
        with suppress(UserError):
            return {"code": FunctionMetric(name).signature}
    if "model" in settings and (path := Path(settings["model"])).exists():
        # A COMET checkpoint's settings lie a folder above it.
        files = [path, path.absolute().parent.parent / "hparams.yaml"] if path.is_file() else sorted(path.rglob("*"))
        return {"files": digest([file_digest(file) for file in files if file.is_file() and ".git" not in file.parts])}
    return {}


class WeightedSum(MeanMetric):
    """Adds up metrics' scores of single outputs. In those, higher is always better, and 1 is the best."""

    def __init__(self, name: str, parts: Sequence[tuple[float, Metric]]) -> None:
        self.name, self._parts, metrics = name, parts, [metric for _, metric in parts]
        self.tallies = tuple(dict.fromkeys(tally for metric in metrics for tally in metric.tallies))
        self.is_journaled = all(metric.is_journaled for metric in metrics)
        for need in ("needs_reference", "needs_source", "needs_documents", "needs_columns"):
            setattr(self, need, any(getattr(metric, need) for metric in metrics))

    @property
    def signature(self) -> str:  # type: ignore[override]
        return " + ".join(f"{weight:g} * ({metric.signature})" for weight, metric in self._parts)

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        columns = {name: np.zeros(len(outputs)) for name in (self.name, *self.tallies)}
        for weight, metric in self._parts:
            scores = metric.score_candidates(sentences, outputs)
            columns[self.name] += weight * np.array(scores[metric.name])
            for tally in scores.keys() & set(metric.tallies):
                columns[tally] = np.maximum(columns[tally], scores[tally])
        return {name: column.tolist() for name, column in columns.items()}

    def release(self) -> None:
        for _, metric in self._parts:
            metric.release()


class MixedMetric(Metric):
    """Holds a metric for each direction of a mix. Each sees only its direction: in a chat, one side's turns."""

    def __init__(self, directions: Sequence[Direction], make: Callable[[Direction], Metric]) -> None:
        self._names = direction_names(directions)  # two spellings of a direction get one name
        self._metrics: dict[str, Metric] = {}
        self.left_out: dict[str, str] = {}
        for direction, name in self._names.items():
            try:
                self._metrics[name] = self._metrics.get(name) or make(direction)
            except UnsupportedDirection as error:
                self.left_out[name] = str(error)
        if not self._metrics:
            require_every_direction(self)
        self._first = first = next(iter(self._metrics.values()))
        self.name, self.tallies, self.is_journaled = first.name, first.tallies, first.is_journaled
        self.higher_is_better, self.needs_documents = first.higher_is_better, first.needs_documents
        self.needs_reference, self.needs_source = first.needs_reference, first.needs_source
        self.rates_documents, self.needs_columns = first.rates_documents, first.needs_columns

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        return "; ".join(f"{name}: {metric.signature}" for name, metric in self._metrics.items())

    def signature_in(self, direction: str) -> str:
        return self._metrics[direction].signature if direction in self._metrics else ""

    def _by_direction(self, sentences: Sequence[Sentence]) -> Iterator[tuple[Metric, list[int]]]:
        """Yield the metric of each direction that occurs, with the indices of its sentences."""
        for name, metric in self._metrics.items():
            if indices := [i for i, sentence in enumerate(sentences) if self._names[sentence.direction] == name]:
                yield metric, indices

    def prepare(self, test_set: Sequence[Sentence]) -> None:
        for metric, indices in self._by_direction(test_set):
            metric.prepare([test_set[i] for i in indices])

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        """The rows of a direction that is left out are zeros. If all sentences are left out, there are no columns."""
        table = np.zeros((len(sentences), 0))
        for metric, indices in self._by_direction(sentences):
            rows = metric.statistics([sentences[i] for i in indices], [outputs[i] for i in indices])
            if not table.size:
                table = np.zeros((len(sentences), rows.shape[1]))
            table[indices] = rows
        return table

    def aggregate(self, sums: Statistics) -> float:
        return self._first.aggregate(sums)

    def counts(self, sums: Statistics) -> dict[str, int]:
        return self._first.counts(sums)

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        columns: dict[str, Statistics] = {}
        for metric, indices in self._by_direction(sentences):
            scores = metric.score_candidates([sentences[i] for i in indices], [outputs[i] for i in indices])
            for name, values in scores.items():
                columns.setdefault(name, np.zeros(len(outputs)))[indices] = values
        return {name: column.tolist() for name, column in columns.items()}

    def release(self) -> None:
        for metric in self._metrics.values():
            metric.release()
