"""The lines of candidates.jsonl and pairs.jsonl."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import ConfigDict, PlainSerializer, PositiveFloat, model_validator

from cplcore.method import Condition, Kind
from cplcore.prompts.tokens import Prompt, as_messages
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import StrPath, json_line
from cplcore.runtime.run_folder import RunFolder
from cplcore.runtime.text import InMemory, Record, read_records, validated
from cplcore.settings import Direction

CANDIDATES_FILE, PAIRS_FILE = "candidates.jsonl", "pairs.jsonl"
FROM_MODEL, FROM_REFERENCE = "model", "reference"  # any other origin is the name of a system
_StoredPrompt = Annotated[Prompt, PlainSerializer(lambda own: own if isinstance(own, str) else as_messages(own))]
_Line = TypeVar("_Line", bound=Record)


class Candidate(Record):
    model_config = ConfigDict(extra="allow")  # a user's own keys survive when scores are added

    condition: Condition | None = None  # one from outside has none
    origin: str = FROM_MODEL
    text: str
    score: float
    scores: dict[str, float] = {}  # noqa: RUF012
    cut_off: bool = False


class CandidateSet(Record):
    """One sentence with its candidate translations."""

    model_config = ConfigDict(extra="allow")

    doc: str
    index: int
    src: str
    ref: str
    src_lang: str | None = None
    tgt_lang: str | None = None
    context: str | None = None
    prompts: dict[str, _StoredPrompt]
    candidates: list[Candidate]
    scored_with: dict[str, dict[str, str]] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _every_candidate_has_its_prompt(self) -> Self:
        for candidate in self.candidates:
            if not candidate.condition and candidate.origin == FROM_MODEL:
                raise ValueError("a candidate lacks the key 'condition', or 'origin' if it is from outside the model")
            if candidate.condition and candidate.condition not in self.prompts:
                raise ValueError(f"the key 'prompts.{candidate.condition}' is missing")
        return self

    def has_scores(self, metric: str, given: dict[str, str]) -> bool:
        """Whether the metric is stored for every candidate, and not under settings other than those `given`."""
        stored = {"dtype": "float32"} | self.scored_with.get(metric, {})
        agrees = all(stored.get(name, value) == value for name, value in given.items())
        return agrees and all(metric in candidate.scores for candidate in self.candidates)

    def ranked_by(self, metric: str) -> Self:
        for candidate in self.candidates:
            candidate.score = candidate.scores[metric]
        return self


class Pair(Record):
    doc: str
    index: int
    kind: Kind
    src_lang: str | None = None
    tgt_lang: str | None = None
    chosen_prompt: _StoredPrompt
    chosen: str
    chosen_score: float | None = None
    chosen_origin: str = FROM_MODEL
    rejected_prompt: _StoredPrompt
    rejected: str
    rejected_score: float | None = None
    rejected_origin: str = FROM_MODEL
    rejected_cut_off: bool = False  # by the length cap, so it has no end-of-turn token
    beta: PositiveFloat | None = None  # in place of --beta, for this pair

    @property
    def direction(self) -> Direction:
        return Direction(self.src_lang, self.tgt_lang)

    @property
    def name(self) -> str:
        return f"{self.doc}#{self.index}"


class Records(Generic[_Line]):
    """Lines to count, and to go through again and again. Each pass gets objects of its own.

    Those of a file are read as they are needed: as objects, all of them would take several times its size.
    """

    def __init__(self, kind: type[_Line], data: StrPath | Iterable[Any], written_at: int | None = None) -> None:
        """With `written_at`, the file must still have that time."""
        if isinstance(data, Records):
            written_at = data._written_at
            data = data.source
        self.source: Path | InMemory = Path(data) if isinstance(data, str | os.PathLike) else InMemory(data)
        self.path = self.source if isinstance(self.source, Path) else None
        self.kind = kind
        self._written_at: int | None = written_at

    def require_unchanged(self) -> None:
        now = self.path.stat().st_mtime_ns if self.path and self.path.exists() else None
        if self._written_at not in (None, now):
            raise UserError(f"{self.path} has changed since a call wrote it; to read it as it is now, give its path")

    def __iter__(self) -> Iterator[_Line]:
        self.require_unchanged()
        if isinstance(self.source, Path):
            return read_records(self.source, self.kind)
        return (validated(self.kind, row, where) for where, row in self.source.rows())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, place: Any) -> Any:
        return list(iter(self))[place]


def keep_records(
    kind: type[_Line], records: Iterable[_Line], folder: RunFolder, name: str
) -> list[_Line] | Records[_Line]:
    """In the folder, by rank 0; where there is none, in every rank's memory."""
    if not folder.path:
        return list(records)
    folder.write([(name, (json_line(record.model_dump(exclude_defaults=True)) for record in records))])
    return Records(kind, folder.path / name, folder.on_main(lambda path: (path / name).stat().st_mtime_ns))
