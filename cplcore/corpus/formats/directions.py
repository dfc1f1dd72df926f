"""One direction out of a file whose rows name their languages, and a count of the others."""

from collections import Counter
from functools import lru_cache
from pathlib import Path

from cplcore.corpus.languages import find_language, require_language, same_language
from cplcore.corpus.settings import CorpusFiles
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import InMemory


@lru_cache(maxsize=4096)
def _written_language(label: str) -> tuple[str | None, str | None] | None:
    language = None if label == "any" else find_language(label)  # WMT's `any` is not Anyin
    return (language.language, language.maximize().script) if language else None


@lru_cache(maxsize=4096)
def may_be(label: str, wanted: str | None) -> bool:
    """A label that names no language cannot contradict the options."""
    return not wanted or not _written_language(label) or same_language(label, wanted)


@lru_cache(maxsize=4096)
def _fits(label: str, wanted: str | None) -> bool:
    """Test sets hold pt_BR beside pt_PT."""
    if not (wanted and _written_language(label)):
        return True
    regions = {require_language(name).territory for name in (label, wanted)} - {None, "XX"}  # mBART writes en_XX
    return same_language(label, wanted) and len(regions) < 2


class Directions:
    def __init__(self, path: Path | InMemory, files: CorpusFiles) -> None:
        self.path, self._wanted = path, (files.src_lang, files.tgt_lang)
        self._first = ["", ""]  # the first source and target language among the rows that were kept
        self._kept, self._others = 0, Counter[str]()

    def keeps(self, *labels: str) -> bool:
        """Of a row's source and target language."""
        if not all(map(_fits, labels, self._wanted)):
            self.skip("-".join(label or "?" for label in labels))
            return False
        for side, label in enumerate(labels):
            if written := _written_language(label):
                first = self._first[side] = self._first[side] or label
                if written != _written_language(first):
                    raise UserError(
                        f"{self.path} has {('sources', 'targets')[side]} in {first} and in {label}, "
                        "so the direction is ambiguous; give --src-lang and --tgt-lang"
                    )
        self._kept += 1
        return True

    def skip(self, direction: str) -> None:
        self._others[direction] += 1

    def _summary(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self._others.most_common(8))

    def require_some(self) -> None:
        if self._others and not self._kept:
            source, target = (language or "any" for language in self._wanted)
            raise UserError(f"{self.path} has nothing from {source} to {target}; its rows are {self._summary()}")

    def report(self) -> None:
        if (skipped := self._others.total()) and self._kept:
            message = "%s: skipped %d of %d rows in other directions: %s"
            log.warning(message, self.path, skipped, skipped + self._kept, self._summary())
