"""Pairs files joined by `cat`, in which one `doc` and `index` name several sentences."""

from collections import Counter, defaultdict

from cplcore.method import CONDITIONS
from cplcore.preference.records import Pair
from cplcore.prompts.tokens import Prompt


class _Sentence:
    """The prompts that one sentence has shown under each kind of pair."""

    def __init__(self) -> None:
        self.prompts: dict[str, set[Prompt]] = {}

    def admits(self, pair: Pair) -> bool:
        own = {pair.chosen_prompt, pair.rejected_prompt}
        agrees = self.prompts.setdefault(pair.kind, own) == own
        return agrees and len(own.union(*self.prompts.values())) <= len(CONDITIONS)


def _runs(pairs: list[Pair]) -> list[list[Pair]]:
    """Neighbours that can be of one sentence."""
    runs: list[list[Pair]] = []
    name, sentence = None, _Sentence()
    for pair in pairs:
        if (pair.doc, pair.index) != name or not sentence.admits(pair):
            name, sentence = (pair.doc, pair.index), _Sentence()
            sentence.admits(pair)
            runs.append([])
        runs[-1].append(pair)
    return runs


def _is_joined(runs: list[list[Pair]]) -> bool:
    """Whether a name comes back with other prompts or with a kind that it had. In a shuffled file it does neither."""
    sentences = defaultdict[tuple[str, int], _Sentence](_Sentence)
    for run in runs:
        sentence = sentences[run[0].doc, run[0].index]
        # The authors' files may have several of the last kind for a sentence.
        repeats = any(pair.kind in sentence.prompts and pair.kind != "cross-worst" for pair in run)
        if repeats or not all(map(sentence.admits, run)):
            return True
    return False


def rename_joined(pairs: list[Pair]) -> None:
    """In a joined file a sentence is a run of neighbours, and each run gets a name of its own."""
    if not _is_joined(runs := _runs(pairs)):
        return
    uses = Counter[tuple[str, int]]()
    for run in runs:
        name = run[0].doc, run[0].index
        uses[name] += 1
        for pair in run if uses[name] > 1 else ():
            pair.doc += f" ({uses[name]})"
