"""A Markdown page keeps its code and its structure. The page is model-written."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown import markdown

from cplcore import read_corpus
from cplcore.corpus.prose import Prose, as_running_text
from cplcore.settings import Direction

FRONT = "---\ntitle: The ferry\n---\n"
PAGE = """
# The ferry #

Run `pip install ferry. Now` first. Then read
[the guide](docs/guide_(new).md), or <https://ferry.example/a.B>.

```sh
pip install ferry
# then wait

ferry --start \t
```

~~~
leave now
~~~

    indented code

> It leaves at dawn, and
> comes back at noon.

1. Bring a coat\x20\x20
   and some tea.

| Name | What it does |
|---|---|
| `start` | Starts the ferry |

[guide]: docs/guide.md
"""


@pytest.fixture
def translated(tmp_path):
    def page(text, translate, name="page.md"):
        (tmp_path / name).write_text(text)
        usual = Direction("en", "de")
        prose = Prose(as_running_text(read_corpus(tmp_path / name), usual), usual)
        return "".join(line + "\n" for line in prose.joined([translate(own.src) for own in prose.sentences]))

    return page


def rendered(text):
    """By Python-Markdown, which shares no code with the parser in use."""
    return " ".join(markdown(text, extensions=["fenced_code", "tables"]).split())


@pytest.mark.parametrize("name", ["page.md", "page.txt"])
def test_only_the_prose_changes(translated, name):
    output = translated(FRONT + PAGE, str.upper, name)
    pieces = re.split(r'(<code.*?</code>|<a href="https.*?</a>|<.*?>)', rendered(PAGE))
    expected = "".join(piece if number % 2 else piece.upper() for number, piece in enumerate(pieces))
    assert output.startswith(FRONT) and rendered(output.removeprefix(FRONT)) == expected
    assert "ferry --start \t\n" in output and "[guide]: docs/guide.md" in output


def test_code_outlives_a_model_that_drops_it(translated):
    assert (
        translated("Run `a b` on X1. See https://a.example/b.", lambda _: "Ja.")
        == "Ja. `a b` Ja. https://a.example/b\n"
    )


def test_a_story_is_not_markdown(translated):
    story = "    It rained.\n\n~~~\n\nShe said `no' and `never'.\n\n~~~\n"
    assert translated(story, str.upper, "story.txt") == story.upper()


PIECES = [*"\n\t\r |#>-*`\\\xa0=", "\n\n", "```", "    ", "1. ", "[ ] ", "a|b\n-|-\n", "\\|", "Go on. ", "<p>", "<d>"]


@settings(max_examples=100)
@given(text=st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_page_keeps_its_text(translated, text):
    page = f"Read this.\n\n{text}\n"
    assert re.sub(r"[\s>]", "", translated(page, str)) == re.sub(r"[\s>]", "", page)  # a quotation's lines are joined
