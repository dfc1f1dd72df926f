"""The table of metrics. To add one, subclass `base.Metric`, and give it an import function and a line in `METRICS`.

`cpl --help` reads this file, so a metric's class, with the libraries that it needs, is imported only when it is used.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from cplcore.runtime.errors import UserError


class UnsupportedDirection(UserError):
    """The metric cannot score these languages, though it may score others."""


class MetricSpec(NamedTuple):
    import_class: Callable[[], type]  # the class is called with the metric's name, `MetricSettings` and `Ranks`
    model: tuple[str, str] = ("", "")  # its key in --metric-models, and the default model
    can_rank: bool = False  # whether it scores single candidates, besides whole test sets
    multilingual: bool = False  # whether one instance scores all directions of a mix


def _surface() -> type:
    from cplcore.metrics.surface import SurfaceMetric

    return SurfaceMetric


def _placeholders() -> type:
    from cplcore.metrics.rules import Placeholders

    return Placeholders


def _terms() -> type:
    from cplcore.metrics.rules import Terms

    return Terms


def _comet() -> type:
    from cplcore.metrics.comet import CometMetric

    return CometMetric


def _metricx() -> type:
    from cplcore.metrics.transformer_metrics import MetricX

    return MetricX


def _coherence() -> type:
    from cplcore.metrics.transformer_metrics import Coherence

    return Coherence


def _alti() -> type:
    from cplcore.metrics.transformer_metrics import Alti

    return Alti


def _blonde() -> type:
    from cplcore.metrics.english import Blonde

    return Blonde


def _entity_consistency() -> type:
    from cplcore.metrics.english import EntityConsistency

    return EntityConsistency


def _entity_accuracy() -> type:
    from cplcore.metrics.english import EntityAccuracy

    return EntityAccuracy


def _markers() -> type:
    from cplcore.metrics.english import MarkerAccuracy

    return MarkerAccuracy


def _fluency() -> type:
    from cplcore.metrics.judge import Fluency

    return Fluency


def _gemba_esa() -> type:
    from cplcore.metrics.judge import GembaEsa

    return GembaEsa


_COMET = "comet", "Unbabel/wmt22-comet-da"
_METRICX = "metricx", "google/metricx-24-hybrid-xl-v2p6"
_SPACY = "spacy", "en_core_web_sm"
_JUDGE = "judge", ""
_BLONDE = "blonde", "blonde-tense", "blonde-pronoun", "blonde-entity", "blonde-dm"
_MARKERS = ("markers", *(f"markers-{kind}" for kind in ("contrast", "cause", "condition", "conjunction", "temporal")))
COMET_WITH_CONTEXT = ("d-comet", "comet-mean")
COMET_FAMILY = ("comet", *COMET_WITH_CONTEXT, "cometkiwi", "xcomet")

METRICS = {
    **dict.fromkeys(("bleu", "chrf", "chrf++", "ter"), MetricSpec(_surface, can_rank=True)),
    "placeholders": MetricSpec(_placeholders, can_rank=True, multilingual=True),
    "terms": MetricSpec(_terms, can_rank=True),
    **dict.fromkeys(("comet", *COMET_WITH_CONTEXT), MetricSpec(_comet, _COMET, can_rank=True, multilingual=True)),
    "cometkiwi": MetricSpec(_comet, ("cometkiwi", "Unbabel/wmt22-cometkiwi-da"), can_rank=True, multilingual=True),
    "xcomet": MetricSpec(_comet, ("xcomet", "Unbabel/XCOMET-XL"), can_rank=True, multilingual=True),
    **dict.fromkeys(("metricx", "metricx-qe"), MetricSpec(_metricx, _METRICX, can_rank=True, multilingual=True)),
    "coherence": MetricSpec(_coherence, ("coherence", "princeton-nlp/sup-simcse-roberta-base")),
    "alti": MetricSpec(_alti, ("alti", "facebook/nllb-200-distilled-600M")),
    **dict.fromkeys(_BLONDE, MetricSpec(_blonde, _SPACY)),
    "entity-consistency": MetricSpec(_entity_consistency, _SPACY),
    "entity-accuracy": MetricSpec(_entity_accuracy, _SPACY),
    **dict.fromkeys(_MARKERS, MetricSpec(_markers, _SPACY)),
    "fluency": MetricSpec(_fluency, _JUDGE),
    "gemba-esa": MetricSpec(_gemba_esa, _JUDGE),
}
DEFAULT_MODELS = dict(spec.model for spec in METRICS.values() if spec.model[0])


def metric_model_key(name: str) -> str:
    """Return the key in --metric-models that names the metric's model, or "" if it has no model."""
    return METRICS[name].model[0] if name in METRICS else ""


_PART = re.compile(r"\s*(?:(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d\d?)?)\s*\*\s*)?(chrf\+\+|[^+*\s][^+*]*?)\s*(?:\+(?!\s*$)|$)")


def weighted_parts(name: str) -> list[tuple[float, str]]:
    """Return the weights and metrics of a sum, such as comet+0.2*terms. A single metric's name gives none."""
    if name in METRICS or not re.search("[+*]", name) or os.path.isfile(name.rpartition(":")[0]):
        return []
    parts = list(_PART.finditer(name))
    if "".join(part[0] for part in parts) != name:
        raise UserError(f"cannot read the metric {name!r}; write a sum as in comet+0.2*placeholders")
    return [(float(part[1] or 1), part[2]) for part in parts]


def part_names(name: str) -> list[str]:
    """Return the metrics in a sum, or else the metric itself."""
    return [part for _, part in weighted_parts(name)] or [name]
