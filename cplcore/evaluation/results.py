"""details.json: all that `cpl eval` measured, from which reports are made with no model at hand."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cplcore import legacy
from cplcore.corpus.directions import direction_names
from cplcore.runtime.errors import UserError, first_problem
from cplcore.settings import Direction

DETAILS_FILE = "details.json"


class _Result(BaseModel):
    # A metric may be undefined, such as the accuracy of names in a text that has none.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Estimate(_Result):
    score: float
    deviations: list[float]  # from the score, in each resample
    sample: str  # a hash of the test data and the resamples: estimates that share it can be compared in pairs
    signature: str = ""
    least_p: float = 0.0  # that so few documents can support
    not_scored: str = ""  # why the metric does not apply
    directions: dict[str, "Estimate"] = {}  # of which this is the mean, if there are several
    seeds: dict[str, float] = Field(default={}, exclude=True)  # in a recipe, the scores of which this is the mean


class Output(_Result):
    """One translation of the whole corpus."""

    texts: list[str]
    counts: dict[str, int]
    scores: dict[str, Estimate] = {}
    segment_merits: list[float] = []  # by the lead metric, negated where lower is better; NaN where not scored
    cut_off: list[bool] = []  # for each segment; empty for a file, and in release 1
    # Among files: a model's folder gives one system with several conditions.
    system: str = ""
    condition: str = ""
    # In a recipe's report, the runs of which `scores` are the means. The other fields are then the first run's.
    seeds: dict[str, "Output"] = Field(default={}, exclude=True)


class Accuracy(_Result):
    """On one part of a contrastive set."""

    test_set: str
    part: str
    items: int
    by_context: dict[str, Estimate]


class Evaluation(_Result):
    of_files: bool = False  # whether the outputs are other systems' files, or one model's conditions
    baseline: str = ""  # the system among those files that the others are tested against, if not the first
    resampling: str = ""
    lead_metric: str = ""  # compares single segments
    lower_is_better: list[str] = []
    directions: list[str] = []  # those that are scored
    segment_directions: list[str] = []
    docs: list[str | None] = []
    sources: list[str] = []
    references: list[str | None] = []
    outputs: dict[str, Output] = {}
    cxmi: dict[str, Estimate] = {}
    contrastive: list[Accuracy] = []

    def in_direction(self, name: str) -> "Evaluation":
        """With that direction's scores in place of the means."""
        if self.directions == [name]:
            return self
        outputs = {
            key: own.model_copy(update={"scores": {metric: e.directions[name] for metric, e in own.scores.items()}})
            for key, own in self.outputs.items()
        }
        cxmi = {key: own.directions[name] for key, own in self.cxmi.items()}
        return self.model_copy(update={"directions": [name], "outputs": outputs, "cxmi": cxmi})

    def files(self) -> Iterator[tuple[str, Iterable[str]]]:
        yield DETAILS_FILE, [self.model_dump_json()]

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        try:
            found = cls.model_validate_json((folder / DETAILS_FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{folder / DETAILS_FILE}: {first_problem(error)}") from None
        if found.outputs and not found.directions:
            found.directions = [*direction_names([Direction(*legacy.evaluation_languages(folder))]).values()]
            found.segment_directions = found.directions * len(found.sources)
        return found
