"""Can preferences teach what no reference shows? Teach t5-small to say "du", from English sources alone.

    python -m benchmarks.learning.house_rule train.jsonl dev.jsonl

The files hold BConTrasT's dialogues. Only the second one's references are read, to measure quality.
"""

import re
from collections.abc import Container, Iterator, Sequence
from functools import partial
from pathlib import Path

import sacrebleu
import snowballstemmer

import cplcore
from benchmarks.learning import experiment
from cplcore.corpus.corpus import Sentence
from cplcore.demo import FORMAL, INFORMAL, YOU
from cplcore.recipes.recipe_file import read_recipe_file

RECIPE = Path(__file__).with_suffix(".toml")
SFT_SENTENCES, PREFERENCE_SENTENCES, VALIDATION_SENTENCES = 1000, 640, 600
_IRREGULAR_VERBS = re.compile(
    r"bist|sind|hast|haben|kannst|können|willst|wollen|wirst|werden|musst|müssen|weißt|wissen"
)
_STEMMER = snowballstemmer.stemmer("german")


def without_address(text: str) -> str:
    """Return the words' stems, without the pronouns and the main irregular verbs in which "du" and "Sie" differ."""
    words = re.findall(r"\w+", INFORMAL.sub("", FORMAL.sub("", text)).lower())
    return " ".join(_STEMMER.stemWords([word for word in words if not _IRREGULAR_VERBS.fullmatch(word)]))


def _chrf_without_address(sources: list[str], outputs: list[str], references: list[str]) -> list[float]:
    texts = zip(map(without_address, outputs), map(without_address, references), strict=True)
    return [sacrebleu.sentence_chrf(output, [reference]).score / 100 for output, reference in texts]


chrf_with_you, chrf_without_you = partial(_chrf_without_address), partial(_chrf_without_address)
vars(chrf_with_you).update(applies_to=lambda sentence: YOU.search(sentence.src))
vars(chrf_without_you).update(applies_to=lambda sentence: not YOU.search(sentence.src))


def with_own_translations(model: cplcore.Model, sentences: Sequence[Sentence]) -> Iterator[experiment.Row]:
    """Make each sentence a document with its predecessor, and give it the untuned model's output as its reference."""
    translations = cplcore.translate(model, [sentence.src for sentence in sentences], condition="sent")
    for sentence, translation in zip(sentences, translations, strict=True):
        if len(translation) < 3 * len(sentence.src):  # or the model has fallen into a loop
            if before := next(sentence.preceding(), None):
                yield experiment.context_row(sentence.name, before.src)
            yield {"doc": sentence.name, "src": sentence.src, "ref": translation}


def with_references(sentences: Sequence[Sentence], seen: Container[str] = ()) -> list[experiment.Row]:
    """Keep the documents whole, but leave a source that is in `seen` as context only."""
    return [
        experiment.context_row(str(s.doc), s.src)
        if s.src.lower() in seen
        else {"doc": s.doc, "src": s.src, "ref": s.ref}
        for s in sentences
    ]


def main() -> None:
    arguments = experiment.parse_arguments(__doc__, "house-rule")
    train, test = (cplcore.read_corpus(path) for path in (arguments.train, arguments.test))
    rest = train[SFT_SENTENCES:-VALIDATION_SENTENCES]
    with_you = {s.src: s for s in rest if YOU.search(s.src) and s.doc not in (rest[0].doc, rest[-1].doc)}
    parts = {"sft": list(train[:SFT_SENTENCES]), "preference": list(with_you.values())[:PREFERENCE_SENTENCES]}
    common = read_recipe_file(str(RECIPE), arguments.set).common
    model = cplcore.Model(**{key: common[key].value for key in ("model", "src_lang", "tgt_lang")})
    splits = {name: list(with_own_translations(model, part)) for name, part in parts.items()}
    seen = {row["src"].lower() for rows in splits.values() for row in rows if "ref" in row}  # dialogues repeat phrases
    splits |= {"validation": with_references(train[-VALIDATION_SENTENCES:]), "test": with_references(test, seen)}
    experiment.run(RECIPE, splits, arguments)


if __name__ == "__main__":
    main()
