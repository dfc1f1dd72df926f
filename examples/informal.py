"""A house rule as a reward: German that says "du", not "Sie". Give it as `--metric examples/informal.py:informal`."""

import re

INFORMAL_YOU = re.compile(r"\b(du|dich|dir|dein(e[mnrs]?)?)\b", re.IGNORECASE)


def informal(sources: list[str], outputs: list[str], references: list[str | None]) -> list[bool]:
    return [bool(INFORMAL_YOU.search(output)) for output in outputs]


informal.needs_reference = False  # type: ignore[attr-defined]
