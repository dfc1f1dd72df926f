"""What page.js reads: the differences between any two outputs, and their sentences."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from cplcore.evaluation.report.differences import compared, main_rivals
from cplcore.evaluation.report.formats import finite
from cplcore.evaluation.report.tables import Entry, Figures, Rivals

_MOST_CHARACTERS = 50_000_000  # of outputs, beyond which the sentences are left to each evaluation's own page


def _rounded(value: float | None) -> float | None:
    return None if value is None else finite(round(value, 4))


def _view(direction: str, entries: Sequence[Entry], places: Mapping[str, int], checks: Figures) -> dict[str, Any]:
    """The figures in one direction, or over all. A pair holds the later output's scores minus the earlier one's."""
    return {
        "direction": direction,
        "scores": {
            places[entry.name]: {metric: _rounded(own.score) for metric, own in entry.output.scores.items()}
            for entry in entries
        },
        "checks": {places[name]: own.get("directions", {}).get(direction, own) for name, own in checks.items()},
        "pairs": {
            f"{places[first.name]},{places[second.name]}": {
                metric: [_rounded(gap["difference"]), _rounded(gap["margin"]), gap["verdict"]]
                for metric, gap in compared(second, first).items()
            }
            for first, second in combinations(entries, 2)
        },
    }


def _sentences(entries: Sequence[Entry]) -> tuple[list[dict[str, Any]], list[list[Any]]]:
    """Where each output's texts are, and the test sets. A row holds all texts of a segment, which compress together."""
    is_listed = sum(len(text) for entry in entries for text in entry.output.texts) <= _MOST_CHARACTERS
    test_sets: dict[object, list[Sequence[str | None]]] = {}
    outputs = []
    for _, _, _, output, evaluation in entries:
        key = tuple(evaluation.sources), tuple(evaluation.references)
        columns = test_sets.setdefault(key, [evaluation.docs, evaluation.segment_directions, *key])
        columns.append(output.texts)
        outputs.append(
            {
                "testSet": list(test_sets).index(key),
                "column": len(columns) - 1,
                "resampling": evaluation.resampling,
                "seeds": list(output.seeds),
                "metric": evaluation.lead_metric,
                "merits": list(map(_rounded, output.segment_merits)) if is_listed else [],
                "cutOff": [number for number, is_cut in enumerate(output.cut_off) if is_cut],
            }
        )
    return outputs, [list(zip(*columns, strict=True)) for columns in test_sets.values() if is_listed]


def page_data(
    views: Mapping[str, Sequence[Entry]], rivals: Rivals, checks: Figures, warnings: Mapping[str, str]
) -> str:
    """Compressed, in base 64. `views` are the entries by direction, and under "" with their scores over all."""
    entries, against = views[""], main_rivals(rivals)
    places = {entry.name: place for place, entry in enumerate(entries)}
    outputs, test_sets = _sentences(entries)
    for entry, own in zip(entries, outputs, strict=True):
        own |= {"name": entry.name, "system": entry.system, "key": entry.key, "warning": warnings.get(entry.name)}
    # The page opens on the last system, as recipes end with the one that they are about.
    shown = max(
        (entry for entry in reversed(entries) if entry.name in against),
        key=lambda entry: entry.key in ("", "sent", "ctx"),
        default=entries[-1],
    )
    data = {
        "outputs": outputs,
        "testSets": test_sets,
        "views": [_view(direction, own, places, checks) for direction, own in views.items()],
        "lowerIsBetter": sorted({metric for entry in entries for metric in entry.evaluation.lower_is_better}),
        "first": {"system": places[shown.name], "baseline": places[against.get(shown.name, entries[0]).name]},
    }
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode(errors="replace"))).decode()
