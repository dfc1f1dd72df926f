"""What a score can hide: outputs that are too long or short, cut off, empty or copies of the source."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from cplcore.evaluation.comparison import defect, length_guides, ratio_to_guides
from cplcore.evaluation.report.formats import Cell, Number, Table, finite
from cplcore.evaluation.report.spread import spread_figures, spread_of
from cplcore.evaluation.report.tables import Entry, Figures, Rivals

FAR = 1.25  # times longer, or shorter
_FAULTS = ("cut off", "empty", "copied")


def _mean(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


def _figures(entry: Entry, numbers: Sequence[int]) -> dict[str, Any]:
    output, evaluation = entry.output, entry.evaluation
    if runs := [_figures(entry._replace(output=own), numbers) for own in output.seeds.values()]:
        ratios = [own["length_ratio"] for own in runs]
        shares = {kind: _mean([own["shares"][kind] for own in runs]) for kind in _FAULTS}
        spread = spread_figures(dict(zip(output.seeds, ratios, strict=True)))
        return runs[0] | {"length_ratio": _mean(ratios), "shares": shares} | spread
    texts, sources = ([column[number] for number in numbers] for column in (output.texts, evaluation.sources))
    references = [evaluation.references[number] for number in numbers]
    relative_to, guides = length_guides(sources, references)
    has_sources = "copied" in output.counts
    rows = [row for row in zip(texts, sources, references, strict=True) if row[1].strip() or not has_sources]
    defects = Counter(defect(*row) for row in rows)
    cut_off = output.counts.get("cut off")
    if cut_off and len(numbers) < len(output.texts):  # release 1 kept only the count
        cut_off = sum(output.cut_off[number] for number in numbers) if output.cut_off else None
    counts = cut_off, defects["empty"], defects["copied"] if has_sources else None
    return {
        "length_ratio": finite(ratio_to_guides(texts, guides)),
        "relative_to": relative_to,
        "shares": {kind: None if n is None else n / max(len(rows), 1) for kind, n in zip(_FAULTS, counts, strict=True)},
    }


def check_figures(entry: Entry) -> dict[str, Any]:
    """As in scores.json, where null stands for what cannot be known."""
    members: dict[str, list[int]] = {}
    for number, name in enumerate(entry.evaluation.segment_directions):
        members.setdefault(name, []).append(number)
    whole = _figures(entry, range(len(entry.output.texts)))
    return whole | ({"directions": {n: _figures(entry, own) for n, own in members.items()}} if len(members) > 1 else {})


def _parts(figures: Figures) -> Mapping[str, Figures]:
    return figures.get("directions", {"": figures})


def _far_lengths(name: str, checks: Figures, rivals: Rivals) -> Iterator[tuple[str, str]]:
    """Each direction in which the output's length is far off, and by how much."""
    baseline = rivals[name].get("baseline")
    for direction, own in _parts(checks[name]).items():
        ratio, guide = own["length_ratio"], "its references"
        if own["relative_to"] == "sources":  # languages differ in length, so only another output can tell
            theirs = _parts(checks[baseline.name]).get(direction, {}).get("length_ratio") if baseline else None
            ratio, guide = ratio / theirs if theirs and ratio is not None else None, "the baseline"
        if ratio is not None and not 1 / FAR <= ratio <= FAR:
            yield direction, f"{ratio:.2f} times as long as {guide}" + f" in {direction}" * bool(direction)


def length_warnings(checks: Figures, rivals: Rivals) -> dict[str, str]:
    """By output."""
    found = {name: [text for _, text in _far_lengths(name, checks, rivals)] for name in checks}
    return {name: f"{name} is {', and '.join(own)}" for name, own in found.items() if own}


def checks_table(checks: Figures, rivals: Rivals) -> Table:
    is_mix, rows, guides, is_marked = any("directions" in own for own in checks.values()), [], set(), False
    for name, figures in checks.items():
        far = dict(_far_lengths(name, checks, rivals))
        for direction, own in (figures.get("directions", {}) | {"": figures}).items():
            shares = [Number(None if share is None else 100 * share, 1) for share in own["shares"].values()]
            labels: list[Cell] = [name, direction or "all"] if is_mix else [name]
            rows.append(
                [*labels, Number(own["length_ratio"], marks="!" * (direction in far), **spread_of(own)), *shares]
            )
            guides.add(own["relative_to"])
        is_marked |= bool(far)
    note = (
        f"Length ratio: the outputs' characters over the {'references' if 'references' in guides else 'sources'}'"
        + ", or the sources' where there are none" * (len(guides) > 1)
        + ", without white space. Cut off: by the length cap. Copied: the source, untranslated."
        + f" !: over {FAR} times too long or too short." * is_marked
    )
    header = ["output", *["direction"] * is_mix, "length ratio", *(f"{kind} %" for kind in _FAULTS)]
    return Table("Length and faults", header, rows, note)
