"""The metrics. A new one is a module with a `Metric`, and a line in `METRICS`."""

from typing import NamedTuple

from cplcore.runtime.errors import UserError


class NotForDirection(UserError):
    """The metric cannot score these languages, though it may score others."""


class Listing(NamedTuple):
    place: str  # module:class, which takes the metric's name, `MetricSettings` and `Ranks`
    model: tuple[str, str] = ("", "")  # its key in --metric-models, and the default
    can_rank: bool = False  # single candidates, and not only report on a test set
    by_direction: bool = True  # one is made for each direction of a mix, and sees those sentences alone


_MULTILINGUAL = {"can_rank": True, "by_direction": False}
_COMET = "comet", "Unbabel/wmt22-comet-da"
_METRICX = "metricx", "google/metricx-24-hybrid-xl-v2p6"
_SPACY, _JUDGE = ("spacy", "en_core_web_sm"), ("judge", "")
_BLONDE = ("blonde", *(f"blonde-{kind}" for kind in ("tense", "pronoun", "entity", "dm")))
_MARKERS = ("markers", *(f"markers-{kind}" for kind in ("contrast", "cause", "condition", "conjunction", "temporal")))
COMET_WITH_CONTEXT = ("d-comet", "comet-mean")
COMET_FAMILY = ("comet", *COMET_WITH_CONTEXT, "cometkiwi", "xcomet")

METRICS = {
    **dict.fromkeys(("bleu", "chrf", "chrf++"), Listing("surface:SurfaceMetric", can_rank=True)),
    **dict.fromkeys(("comet", *COMET_WITH_CONTEXT), Listing("comet:CometMetric", _COMET, **_MULTILINGUAL)),
    "cometkiwi": Listing("comet:CometMetric", ("cometkiwi", "Unbabel/wmt22-cometkiwi-da"), **_MULTILINGUAL),
    "xcomet": Listing("comet:CometMetric", ("xcomet", "Unbabel/XCOMET-XL"), **_MULTILINGUAL),
    **dict.fromkeys(("metricx", "metricx-qe"), Listing("metricx:MetricX", _METRICX, **_MULTILINGUAL)),
    "coherence": Listing("coherence:CoherenceMetric", ("coherence", "princeton-nlp/sup-simcse-roberta-base")),
    "alti": Listing("alti:AltiMetric", ("alti", "facebook/nllb-200-distilled-600M")),
    **dict.fromkeys(_BLONDE, Listing("blonde:BlondeMetric", _SPACY)),
    "entity-consistency": Listing("discourse:EntityConsistency", _SPACY),
    "entity-accuracy": Listing("discourse:EntityAccuracy", _SPACY),
    **dict.fromkeys(_MARKERS, Listing("discourse:MarkerAccuracy", _SPACY)),
    "fluency": Listing("judge:Fluency", _JUDGE),
    "gemba-esa": Listing("judge:GembaEsa", _JUDGE),
}
DEFAULT_MODELS = dict(listing.model for listing in METRICS.values() if listing.model[0])


def model_slot(name: str) -> str:
    """The key of --metric-models that names a metric's model, if it has one."""
    return METRICS[name].model[0] if name in METRICS else ""
