"""The lines of candidates.jsonl and pairs.jsonl, and a lazy sequence of such lines."""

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
_StoredPrompt = Annotated[Prompt, PlainSerializer(lambda p: p if isinstance(p, str) else as_messages(p))]
_Line = TypeVar("_Line", bound=Record)


class Candidate(Record):
    model_config = ConfigDict(extra="allow")  # keys that a user added survive when scores are added

    condition: Condition | None = None  # None unless the model wrote it
    origin: str = FROM_MODEL
    text: str
    score: float  # the one that ranks it
    scores: dict[str, float] = {}  # noqa: RUF012 (by metric)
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
    scored_with: dict[str, dict[str, str]] = {}  # noqa: RUF012 (each metric's settings)

    @model_validator(mode="after")
    def _every_candidate_has_its_prompt(self) -> Self:
        for candidate in self.candidates:
            if not candidate.condition and candidate.origin == FROM_MODEL:
                raise ValueError("a candidate lacks the key 'condition', or 'origin' if it is from outside the model")
            if candidate.condition and candidate.condition not in self.prompts:
                raise ValueError(f"the key 'prompts.{candidate.condition}' is missing")
        return self

    def has_scores(self, metric: str, required: dict[str, str]) -> bool:
        """Return whether every candidate has the metric's score, under no settings that contradict `required`."""
        stored = {"dtype": "float32"} | self.scored_with.get(metric, {})
        agrees = all(stored.get(name, value) == value for name, value in required.items())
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
    """The lines of a file or of a list, which can be counted and iterated repeatedly. Each pass makes new objects.

    A file is read as its lines are needed: as objects, all of them would take several times its size.
    """

    def __init__(self, line_class: type[_Line], data: StrPath | Iterable[Any], written_at: int | None = None) -> None:
        """With `written_at`, the file must still have that modification time."""
        if isinstance(data, Records):
            written_at = data._written_at
            data = data.source
        self.source: Path | InMemory = Path(data) if isinstance(data, str | os.PathLike) else InMemory(data)
        self.path = self.source if isinstance(self.source, Path) else None
        self.line_class = line_class
        self._written_at: int | None = written_at

    def require_unchanged(self) -> None:
        now = self.path.stat().st_mtime_ns if self.path and self.path.exists() else None
        if self._written_at not in (None, now):
            raise UserError(f"{self.path} has changed since a call wrote it; to read it as it is now, give its path")

    def __iter__(self) -> Iterator[_Line]:
        self.require_unchanged()
        if isinstance(self.source, Path):
            return read_records(self.source, self.line_class)
        return (validated(self.line_class, row, where) for where, row in self.source.rows())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(iter(self))[index]


def store_records(
    line_class: type[_Line], records: Iterable[_Line], folder: RunFolder, name: str
) -> list[_Line] | Records[_Line]:
    """Have rank 0 write the records to the folder. Without a folder, every rank keeps them in a list."""
    if not folder.path:
        return list(records)
    folder.write([(name, (json_line(record.model_dump(exclude_defaults=True)) for record in records))])
    return Records(line_class, folder.path / name, folder.on_main(lambda path: (path / name).stat().st_mtime_ns))
