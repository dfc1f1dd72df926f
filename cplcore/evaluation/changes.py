"""What context and training change, by each rule: a metric that only passes or fails a sentence."""

from typing import NamedTuple

from cplcore.evaluation.comparison import Entry
from cplcore.evaluation.formats import printable


class Change(NamedTuple):
    title: str
    counts: list[tuple[str, int]]  # how many sentences pass in the rival's output, and then in the featured one
    total: int
    example: list[tuple[str, str]]  # labelled texts. Empty unless the change is significant

    def __str__(self) -> str:
        (rival, before), (name, after) = self.counts
        lines = [f"{self.title}: {before} of {self.total} sentences pass in {rival}, and {after} in {name}."]
        width = max((len(label) for label, _ in self.example), default=0)
        return "\n".join(map(printable, lines + [f"  {label:{width}}  {text}" for label, text in self.example]))


def rule_changes(entry: Entry) -> list[Change]:
    """Set an output against its own `sent` output and against the baseline's."""
    return [
        _change(metric, entry, rival, "Context" if role == "sent" else entry.system)
        for role, rival in entry.rivals.items()
        if _can_count(entry, rival) and (role != "sent" or entry.condition == "ctx")
        for metric, test in entry.compare(rival).items()
        if metric in entry.output.passes and metric in rival.output.passes and test["verdict"] != "undefined"
    ]


def _can_count(entry: Entry, rival: Entry) -> bool:
    """A verdict on a mean over seeds or directions could contradict the counts."""
    is_mean = entry.output.seeds or rival.output.seeds or len(entry.evaluation.directions) > 1
    return not is_mean and entry.evaluation.sources == rival.evaluation.sources


def _change(metric: str, entry: Entry, rival: Entry, cause: str) -> Change:
    before, after = rival.output.passes[metric], entry.output.passes[metric]
    counts = [(rival.name, before.count(True)), (entry.name, after.count(True))]
    rule, verdict = metric.rpartition(":")[2], entry.compare(rival)[metric]["verdict"]
    total, is_better = len(after) - after.count(None), verdict == "better"
    if verdict == "cannot tell":
        return Change(f"{cause} does not change “{rule}” beyond chance", counts, total, [])
    index, evaluation = list(zip(before, after, strict=True)).index((not is_better, is_better)), entry.evaluation
    example = [("source", evaluation.sources[index]), *((e.name, e.output.texts[index]) for e in (rival, entry))]
    if cause == "Context" and index and evaluation.docs[index - 1] == evaluation.docs[index]:
        example.insert(0, ("context", evaluation.sources[index - 1]))
    return Change(f"{cause} makes “{rule}” {verdict}", counts, total, example)
