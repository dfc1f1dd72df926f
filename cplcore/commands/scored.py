"""The candidates file as `cpl sample` reads and writes it, and what it says of its scores."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ConfigDict

from cplcore.data.records import Candidate, CandidateSet
from cplcore.data.text import read_records
from cplcore.options.sample import SampleOptions

CANDIDATES_FILE, PAIRS_FILE = "candidates.jsonl", "pairs.jsonl"


class ScoredCandidate(Candidate):
    model_config = ConfigDict(extra="allow")  # a user's own keys survive when scores are added


class ScoredSet(CandidateSet):
    model_config = ConfigDict(extra="allow")

    candidates: list[ScoredCandidate]  # type: ignore[assignment]
    scored_with: dict[str, dict[str, str]] = {}  # noqa: RUF012

    def has_scores(self, options: SampleOptions) -> bool:
        """Whether --metric is stored for every candidate, and not under settings other than those the user gave."""
        stored = self.scored_with.get(options.metric, {})
        given = options.metric_settings(options.metric, with_defaults=False)
        agrees = all(stored.get(name, value) == value for name, value in given.items())
        return agrees and all(options.metric in candidate.scores for candidate in self.candidates)

    def ranked_by(self, metric: str) -> "ScoredSet":
        for candidate in self.candidates:
            candidate.score = candidate.scores[metric]
        return self


def read_scored(path: Path) -> Iterator[ScoredSet]:
    """Line by line: as objects, a whole file would take several times its size."""
    return (record for _, record in read_records(path, ScoredSet))
