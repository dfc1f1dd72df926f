"""Paragraphs into sentences, and back. A Markdown page keeps its code and structure. The texts are model-written."""

import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown import markdown

from cplcore import read_corpus
from cplcore.corpus.corpus import Segment, place_in_documents
from cplcore.corpus.prose import Prose, as_running_text
from cplcore.settings import Direction

PARAGRAPHS = [
    "The ferry left at dawn, and Dr. Okafor was not on it. She had stayed behind to mend the nets, which the storm had "
    "torn from end to end. Nobody in Port Ellis thanked her. By noon the harbour was empty, and the gulls had gone.",
    "It rained for three days afterwards. The road to the Old Mill was closed, so that the post came by boat or not at "
    "all. Was anybody surprised? Not in the least.",
]


def prose(text, source="en", target="de"):
    return Prose(place_in_documents([Segment("1", text, None)]), Direction(source, target))


def marked(text, *languages):
    """Return the text with each sentence in brackets."""
    split = prose(text, *languages)
    return split.joined([f"[{sentence.src}]" for sentence in split.sentences])[0]


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("English", "[Mr. Lee paid $3.50.] [Was it enough?] [Yes!]"),
        ("deu", "[Am 3. Oktober kam Dr. Meier.] [Er blieb.]"),
        ("fr", "[M. Dupont est venu.] [Il a vu Mme. Roy et J.-P. Martin.] [Il fait 20 °C.] [Prenez la route B.]"),
        ("es", "[Llegó D. Juan con J. Pérez.] [Dña. Ana no.]"),
        ("it", "[Amo G. Verdi.] [E tu?]"),
        ("en", "[So did I.] [We met J. Smith.]"),
        ("hin_Deva", "[वह घर गया।] [क्या तुम आओगे?]"),
        ("ar", "[هل عاد؟] [نعم.]"),
        ("zh-TW", "[他說：“你好。”][然後走了。][真的嗎？]"),
        ("ja", "[今日は晴れです。][行きますか？]"),
    ],
)
def test_sentences_in_several_scripts(language, expected):
    assert marked(expected.replace("[", "").replace("]", ""), language, language) == expected


@pytest.mark.parametrize(("target", "space"), [("zh", ""), ("Japanese", ""), ("yue", ""), ("ko", " "), ("th", " ")])
def test_the_targets_script_decides_the_spaces(target, space):
    assert marked("It rains. We stay.", "en", target) == f"[It rains.]{space}[We stay.]"


@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_wrapping_at_any_usual_width_changes_nothing(between):
    expected = marked(between.join(PARAGRAPHS))
    assert expected.count("[") == 8 and expected.count("\n") == len(between)
    for width in range(45, 121):
        wrapped = [textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS]
        if between == "\n\n" or len(wrapped[0].rpartition("\n")[2]) < 0.7 * width:  # else nothing shows its end
            assert marked(between.join(wrapped)) == expected, width


def test_wrapped_chinese_gets_no_spaces():
    text = "渡船在天亮的时候离开了港口而医生并不在船上。她留下来修补被暴风雨撕破的渔网，村里没有一个人向她道谢。"
    assert marked(textwrap.fill(text, 20), "zh", "en") == marked(text, "zh", "en")


@pytest.mark.parametrize(
    "expected",
    [
        "\n[Chapter One]\n[It rained.] [We stayed in.]\n\n\n* * *\n\n\t[Then it stopped.]\n42\n",
        "# [What to bring when you take the early ferry]\n[Anything that keeps you warm in the wind is fine.]",
        "[Bring these things with you when you take the ferry]\n- [a coat that keeps the wind out]\n  * [tea]",
        "[1. put on a coat that keeps the wind and the rain out]\n[2. take the ferry that leaves the harbour at dawn]",
        "[The first of these two lines is a whole paragraph.]\n[The second of these two lines is another of them.]",
        "[Yours sincerely,]\n[Ada Okafor]\n[Port Ellis]",
    ],
)
def test_lines_that_are_not_wrapped_stay(expected):
    assert marked(expected.replace("[", "").replace("]", "")) == expected


def test_among_paragraphs_of_one_line_nothing_is_wrapped():
    assert marked("\n".join([*PARAGRAPHS, "so windy today", "same here"])).endswith("\n[so windy today]\n[same here]")


def test_a_line_that_goes_on_in_lower_case_is_joined():
    assert marked("- a well-\n  known\n  road\n- a path") == "- [a well-known road]\n- [a path]"


PROSE_PIECES = [
    *" \n\t\r.!?…。।\"'“”()-*#1<>\u2028\u00a0\u200b\u0301😀",
    "\n\n",
    ". ",
    "Dr. ",
    "The ferry ",
    "left",
    "船",
    "<d>",
    "`",
    "`a`",
    "X1",
    "http://a",
    "](",
]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(PROSE_PIECES) | st.text(max_size=3), max_size=60).map("".join),
    st.sampled_from(["en", "de", "zh", "ja", "hi", "bho"]),
)
def test_no_text_and_no_blank_line_is_lost(text, language):
    split = prose(text, language)
    (copied,) = split.joined([sentence.src for sentence in split.sentences])
    assert "".join(copied.split()) == "".join(text.split())
    assert [line.strip() for line in copied.split("\n")].count("") == [x.strip() for x in text.split("\n")].count("")
    assert all(sentence.src.strip() for sentence in split.sentences)


def test_a_sentence_without_a_translation_stays_and_is_reported(caplog):
    assert prose("It rains. We stay. All day.").joined(["Es regnet.", "", "Lange."]) == ["Es regnet. We stay. Lange."]
    assert "'We stay.'" in caplog.text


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
        direction = Direction("en", "de")
        prose = Prose(as_running_text(read_corpus(tmp_path / name), direction), direction)
        return "".join(line + "\n" for line in prose.joined([translate(sentence.src) for sentence in prose.sentences]))

    return page


def rendered(text):
    """Render with Python-Markdown, which shares no code with the parser in use."""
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


MARKDOWN_PIECES = [
    *"\n\t\r |#>-*`\\\xa0=",
    "\n\n",
    "```",
    "    ",
    "1. ",
    "[ ] ",
    "a|b\n-|-\n",
    "\\|",
    "Go on. ",
    "<p>",
    "<d>",
]


@settings(max_examples=100)
@given(text=st.lists(st.sampled_from(MARKDOWN_PIECES), max_size=30).map("".join))
def test_any_page_keeps_its_text(translated, text):
    page = f"Read this.\n\n{text}\n"
    assert re.sub(r"[\s>]", "", translated(page, str)) == re.sub(r"[\s>]", "", page)  # a quotation's lines are joined
