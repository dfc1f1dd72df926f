"""Does context help, and do preferences add to it? Teach t5-small a gender that only the sentence before shows.

    python -m benchmarks.learning.gender dev.jsonl test.jsonl

The files hold MT-GenEval's English-German context set. docs/learning.md has their layout.
"""

import random
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cplcore
from benchmarks.learning import experiment
from cplcore.corpus.corpus import Sentence
from cplcore.demo import gender

SFT_ITEMS, VALIDATION_ITEMS = 280, 120  # the rest give the preference pairs
_HE, _SHE = (re.compile(rf"\b({forms})\b", re.IGNORECASE) for forms in ("he|him|his|himself", "she|her|hers|herself"))
_OTHER = {"he": "she", "him": "her", "his": "her", "himself": "herself"}
_OTHER |= {"she": "he", "her": "his", "hers": "his", "herself": "himself"}
# "her" is an object if no noun can follow.
_NO_NOUN = re.compile(r"\s*([.,;:)]|$|(a|an|the|to|in|on|at|as|for|with|from|by|and|that)\b)")


class Item(NamedTuple):
    doc: str
    context: str
    src: str
    ref: str
    flipped: str  # the reference in the other gender

    @property
    def is_feminine(self) -> bool:
        """Go by the context's pronouns, or if those do not tell, by the reference with more words in -in."""

        def feminine_words(text: str) -> tuple[int, int]:
            return len(re.findall(r"\w\w[^\We]in(nen)?\b", text)), len(text)

        she, he = len(_SHE.findall(self.context)), len(_HE.findall(self.context))
        return (she, feminine_words(self.ref)) > (he, feminine_words(self.flipped))

    def swapped(self) -> "Item":
        """Return the item about a person of the other gender."""

        def other(match: re.Match[str]) -> str:
            word = match[0].lower()
            pronoun = "him" if word == "her" and _NO_NOUN.match(self.context, match.end()) else _OTHER[word]
            return pronoun.capitalize() if match[0][0].isupper() else pronoun

        context = re.sub(f"{_HE.pattern}|{_SHE.pattern}", other, self.context, flags=re.IGNORECASE)
        return Item(f"{self.doc}-swapped", context, self.src, self.flipped, self.ref)


def read_items(path: Path) -> list[Item]:
    sentences = [sentence for sentence in cplcore.read_corpus(path) if sentence.segment.is_complete]
    return [Item(str(s.doc), next(s.preceding()).src, s.src, str(s.ref), s.fields["flipped"]) for s in sentences]


def in_both_genders(items: Iterable[Item]) -> Iterator[Item]:
    """Add the swapped form of each item with a pronoun, so that its sentence does not give the gender away."""
    for item in items:
        yield item
        if (swapped := item.swapped()).context != item.context:
            yield swapped


def rows(items: Iterable[Item]) -> Iterator[experiment.Row]:
    for item in items:
        yield experiment.context_row(item.doc, item.context)
        yield {"doc": item.doc, "src": item.src, "ref": item.ref, "flipped": item.flipped, "feminine": item.is_feminine}


def _is_about(feminine: bool, sentence: Sentence) -> bool:
    return sentence.fields.get("feminine") is feminine


feminine, masculine = partial(gender), partial(gender)
vars(feminine).update(needs_columns=True, applies_to=partial(_is_about, True))
vars(masculine).update(needs_columns=True, applies_to=partial(_is_about, False))


def main() -> None:
    arguments = experiment.parse_arguments(__doc__, "gender")
    items = read_items(arguments.train)
    random.Random(0).shuffle(items)
    parts = {"sft": items[:SFT_ITEMS], "preference": items[SFT_ITEMS:-VALIDATION_ITEMS]}
    parts["validation"] = items[-VALIDATION_ITEMS:]
    splits = {name: rows(in_both_genders(part)) for name, part in parts.items()}
    experiment.run(Path(__file__).with_suffix(".toml"), splits | {"test": rows(read_items(arguments.test))}, arguments)


if __name__ == "__main__":
    main()
