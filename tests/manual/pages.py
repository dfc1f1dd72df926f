"""The README and the pages of docs/, and the code blocks in them."""

import re
import shlex

from tests.support.commands import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def blocks(page):
    """Each block's language and text. One without a language shows a format, and is not code."""
    return [(language, text) for language, text in _BLOCK.findall((ROOT / page).read_text()) if language]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def commands(script):
    """Each command's words, up to any pipe."""
    for line in script.replace("\\\n", " ").splitlines():
        if words := shlex.split(line.partition(" | ")[0], comments=True):
            yield words
