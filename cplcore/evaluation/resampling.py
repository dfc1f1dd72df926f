"""A test set's resamples: each direction's own, and those behind the mean over the directions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import by_direction
from cplcore.evaluation.results import Estimate
from cplcore.evaluation.significance import Bootstrap, are_enough, mean_estimate
from cplcore.metrics.base import Statistics


def _with_copies_joined(
    sentences: Sequence[Sentence], directions: Sequence[str], units: Mapping[int, object]
) -> dict[int, object]:
    """A text that comes again in another direction, or reversed, is one unit: it is hard or easy in both."""
    members, joined = defaultdict(list), dict[int, object]()
    for number, unit in units.items():
        members[unit].append(number)
    first: dict[object, object] = {}
    repeats = Counter[object]()
    for unit, numbers in members.items():
        keys = []
        for side in dict.fromkeys(zip(*((sentences[n].src, sentences[n].ref) for n in numbers), strict=True)):
            repeats[directions[numbers[0]], side] += 1  # within a direction, a repeat stays a unit of its own
            keys += [(side, repeats[directions[numbers[0]], side])] * any(side)
        same = next((first[key] for key in keys if key in first), unit)
        first |= dict.fromkeys(keys, same)
        joined |= dict.fromkeys(numbers, same)
    return joined


def _linked_directions(segments: Mapping[str, Sequence[int]], units: Mapping[int, object]) -> list[list[str]]:
    """In groups that share no unit."""
    groups: list[tuple[list[str], set[object]]] = []
    for name, numbers in segments.items():
        names, own = [name], {units[number] for number in numbers}
        for group in [group for group in groups if not own.isdisjoint(group[1])]:
            groups.remove(group)
            names, own = group[0] + names, group[1] | own
        groups.append((names, own))
    return [names for names, _ in groups]


class Resampling:
    """A direction gets the resamples that it would get alone.

    For the mean, directions that share documents are drawn together, and all others each within themselves.
    """

    def __init__(
        self, sentences: Sequence[Sentence], counted: Sequence[int], resamples: int, whole_documents: bool = False
    ) -> None:
        """With `whole_documents`, they are the units however few they are."""
        numbers, scored = by_direction(sentences), set(counted)
        names = {number: name for name, own in numbers.items() for number in own}
        self.directions = [names[number] for number in range(len(sentences))]
        self.segments = {name: kept for name, own in numbers.items() if (kept := [n for n in own if n in scored])}

        self._own: dict[str, Bootstrap] = {}
        units: dict[int, object] = {}
        for name, own in self.segments.items():
            docs = [sentences[number].doc for number in own]
            by_document = are_enough(docs) or (whole_documents and None not in docs)
            units |= zip(own, docs if by_document else own, strict=True)
            texts = [(s.src, s.ref, *s.segment.more_refs) for s in (sentences[number] for number in own)]
            test_data = list(zip(*zip_longest(*texts), strict=True))  # padded to one width, as stored results hash it
            self._own[name] = Bootstrap([units[number] for number in own], resamples, test_data)

        units = _with_copies_joined(sentences, self.directions, units) if len(self.segments) > 1 else units
        self._groups: list[tuple[list[str], Bootstrap]] = []
        for group in _linked_directions(self.segments, units):
            own = [number for name in group for number in self.segments[name]]
            weights = [1 / len(self.segments[self.directions[number]]) for number in own]
            alone = self._own[group[0]] if len(group) == 1 else None
            self._groups.append((group, alone or Bootstrap([units[n] for n in own], resamples, weights=weights)))
        kinds = {
            "segments, for want of enough documents" if isinstance(own, int) else "documents" for own in units.values()
        }
        size = sum(bootstrap.size for _, bootstrap in self._groups)
        self.description = f"{resamples} resamples of {size} {' or '.join(sorted(kinds))}"

    def estimate(
        self,
        rows: Statistics,
        aggregate: Callable[[Statistics], float],
        signature_in: Callable[[str], str] = lambda _: "",
        left_out: Mapping[str, str] | None = None,
    ) -> Estimate:
        """Of the one direction, or the mean of several. `rows` are all segments'."""
        directions = {}
        for name, numbers in self.segments.items():
            if left_out and name in left_out:
                directions[name] = self._own[name].without_score(left_out[name])
            else:
                directions[name] = self._own[name].estimate(rows[numbers], aggregate, signature_in(name))
        groups = []
        for group, bootstrap in self._groups:
            start, together = 0, []
            for name in group:
                numbers, own = self.segments[name], directions[name]
                is_final = len(group) == 1 or own.not_scored
                together.append(own if is_final else bootstrap.estimate(rows[numbers], aggregate, start=start))
                start += len(numbers)
            groups.append(together)
        return mean_estimate(directions, groups)
