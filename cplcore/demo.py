"""Two checks of English-German translations, written as a user's own metrics are. The recipe `quickstart` uses them."""

import re
from typing import Any

YOU = re.compile(r"(?<!thank )\byou(rs?)?\b", re.IGNORECASE)
FORMAL = re.compile(r"\b(Sie|Ihnen|Ihr(e[mnrs]?)?)\b")
INFORMAL = re.compile(r"\b(du|dich|dir|dein(e[mnrs]?)?)\b", re.IGNORECASE)
_DU = re.compile(r"\bdu\b", re.IGNORECASE)
_VERB_FOR_DU = re.compile(r"\b(?!(ist|selbst|erst|zuerst|fast|sonst)\b)\w+[sß]t\b", re.IGNORECASE)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def gender(sources: list[str], outputs: list[str], references: list[str], columns: list[dict[str, Any]]) -> list[bool]:
    """An output is right if it has a word that only the reference has, and none that only the column `flipped` has."""

    def is_right(output: set[str], right: set[str], wrong: set[str]) -> bool:
        return bool(output & (right - wrong)) and not output & (wrong - right)

    rows = zip(outputs, references, columns, strict=True)
    return [is_right(words(output), words(reference), words(row["flipped"])) for output, reference, row in rows]


def informal(sources: list[str], outputs: list[str], references: list[str | None]) -> list[bool]:
    """A house rule: say "du", with a verb that agrees, and never "Sie"."""

    def is_kept(output: str) -> bool:
        agrees = _VERB_FOR_DU.search(output) or not _DU.search(output)
        return bool(INFORMAL.search(output) and agrees and not FORMAL.search(output))

    return list(map(is_kept, outputs))


vars(gender).update(needs_columns=True, applies_to=lambda sentence: sentence.fields.text("flipped"))
vars(informal).update(needs_reference=False, needs_source=True, applies_to=lambda sentence: YOU.search(sentence.src))
