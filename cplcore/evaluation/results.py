"""details.json: all that `cpl eval` measured, from which reports are made with no model at hand."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from cplcore.runtime.errors import UserError, first_problem
from cplcore.runtime.files import write_lines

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


class Output(_Result):
    """One translation of the whole corpus."""

    texts: list[str]
    counts: dict[str, int]
    scores: dict[str, Estimate] = {}
    segment_merits: list[float] = []  # by the lead metric, negated where lower is better; NaN where not scored


class Accuracy(_Result):
    """On one part of a contrastive set."""

    test_set: str
    part: str
    items: int
    by_context: dict[str, Estimate]


class Evaluation(_Result):
    of_files: bool = False  # whether the outputs are other systems' files, or one model's conditions
    resampling: str = ""
    lead_metric: str = ""  # compares single segments
    lower_is_better: list[str] = []
    docs: list[str | None] = []
    sources: list[str] = []
    references: list[str | None] = []
    outputs: dict[str, Output] = {}
    cxmi: dict[str, Estimate] = {}
    contrastive: list[Accuracy] = []

    def write(self, folder: Path) -> None:
        write_lines(folder / DETAILS_FILE, [self.model_dump_json()])

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        try:
            return cls.model_validate_json((folder / DETAILS_FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{folder / DETAILS_FILE}: {first_problem(error)}") from None
