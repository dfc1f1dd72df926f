"""A generated pair of languages in which one word of a sentence can be translated only from the sentence before.

A source sentence is `adjective noun verb object adverb .`, and its translation, word for word by a random lexicon,
is `article noun adjective object adverb verb .`. The article shows the noun's gender. From a document's second sentence
on, the object is a pronoun. The source has one pronoun; the target has one for each gender, and takes that of the
previous sentence's noun. Genders are drawn evenly and independently, so the sentence alone says nothing of it.
"""

import random
from collections.abc import Iterator
from itertools import product

GENDERS = 3
SENTENCES_PER_DOCUMENT = 5
_NOUNS_PER_GENDER = 4
# Their words are drawn by Zipf's law, so that SFT leaves the rare ones half learned, as it does in real text.
_OPEN_CLASSES = {"adjective": 100, "verb": 100, "adverb": 100, "name": 10}
_FALSE_FRIEND_RANKS = (2, 4, 6)  # of the adjectives, verbs and adverbs

Word = tuple[str, str]  # in the source, and in the target


def _spellings(consonants: str, rng: random.Random) -> list[str]:
    syllables = list(map("".join, product(consonants, "aeiou")))
    words = list(map("".join, product(syllables, syllables)))
    return rng.sample(words, len(words))


class Language:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        source, target = _spellings("bdgmnvw", self._rng), _spellings("fklprst", self._rng)

        def words(count: int) -> list[Word]:
            return [(source.pop(), target.pop()) for _ in range(count)]

        self.nouns = [words(_NOUNS_PER_GENDER) for _ in range(GENDERS)]
        pronoun = source.pop()
        self.pronouns = [(pronoun, target.pop()) for _ in range(GENDERS)]
        self.articles = [("", target.pop()) for _ in range(GENDERS)]
        self._open = {name: words(count) for name, count in _OPEN_CLASSES.items()}
        misleading = product(("adjective", "verb", "adverb"), _FALSE_FRIEND_RANKS)
        self.false_friends = {self._open[name][rank - 1][1]: target.pop() for name, rank in misleading}

    def spellings(self) -> list[str]:
        classes = [*self.nouns, self.pronouns, self.articles, *self._open.values()]
        spellings = [spelling for words in classes for word in words for spelling in word]
        return [".", *spellings, *self.false_friends.values()]

    def _draw(self, word_class: str) -> Word:
        words = self._open[word_class]
        return self._rng.choices(words, [1 / rank for rank in range(1, len(words) + 1)])[0]

    def _translate(self, word: Word, error_rate: float) -> str:
        errs = self._rng.random() < error_rate  # drawn for every word, so that the rate changes nothing else
        return self.false_friends.get(word[1], word[1]) if errs else word[1]

    def documents(self, name: str, count: int, error_rate: float = 0.0) -> Iterator[dict[str, str]]:
        """Yield the rows of `count` new documents. A word that has a false friend gets that at `error_rate`."""
        for number in range(count):
            direct_object = self._draw("name")
            for _ in range(SENTENCES_PER_DOCUMENT):
                gender = self._rng.randrange(GENDERS)
                noun = self._rng.choice(self.nouns[gender])
                adjective, verb, adverb = map(self._draw, ("adjective", "verb", "adverb"))
                src = [word[0] for word in (adjective, noun, verb, direct_object, adverb)]
                translated = self.articles[gender], noun, adjective, direct_object, adverb, verb
                ref = [self._translate(word, error_rate) for word in translated]
                yield {"doc": f"{name}-{number}", "src": " ".join([*src, "."]), "ref": " ".join([*ref, "."])}
                direct_object = self.pronouns[gender]

    def equal_but_for_pronouns(self, first: str, second: str) -> bool:
        forms = {form: "" for _, form in self.pronouns}
        return [forms.get(word, word) for word in first.split()] == [forms.get(word, word) for word in second.split()]

    def pronoun_accuracy(self, outputs: list[str], references: list[str]) -> float:
        """Return the percentage of the sentences with a pronoun whose output has the right one, once, and no other."""
        forms = {form for _, form in self.pronouns}

        def found(text: str) -> list[str]:
            return [word for word in text.split() if word in forms]

        right = [found(text) == found(ref) for text, ref in zip(outputs, references, strict=True) if found(ref)]
        return 100 * sum(right) / len(right)
