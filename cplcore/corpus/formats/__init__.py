"""The kinds of file that a corpus can be. A new format is a module with a reader, and a line in `FORMATS`."""

from typing import NamedTuple

from cplcore.runtime.text import PARQUET, WORKBOOK


class Format(NamedTuple):
    reader: str = ""  # module:function, which takes a path and `CorpusFiles` and yields `Segment`s. Empty: refused
    suffixes: str = ""
    start: str = ""  # a pattern for its first lines, where the name does not tell. The first that matches counts


TEXT, JSON, CSV, TSV, XML, TMX, SGML = "plain text", "JSON", "a CSV table", "a TSV table", "XML", "TMX", "SGML"
XLIFF, TABBED = "XLIFF", "a table, with a tab in every line"
_PROLOGUE = r"\A(<[?!][^<>]*>\s*)*"

FORMATS = {
    **dict.fromkeys((TEXT, TABBED), Format("tables:read_text_or_table")),
    CSV: Format("tables:read_text_or_table", "csv"),
    TSV: Format("tables:read_text_or_table", "tsv"),
    JSON: Format("json_rows:read_json_corpus", "jsonl json ndjson"),
    PARQUET: Format("json_rows:read_json_corpus"),
    WORKBOOK: Format("sheets:read_workbook"),
    TMX: Format("tmx:read_tmx", "tmx", _PROLOGUE + r"<tmx\b"),
    XLIFF: Format("", "xlf xliff", _PROLOGUE + r"<xliff\b"),
    "HTML": Format("", "html htm", r"\A<(!doctype )?html\b"),
    XML: Format("markup:read_xml", "", r"\A<(\?xml|dataset|mteval)\b"),
    SGML: Format("markup:read_xml", "sgm sgml", r"\A<(srcset|refset|tstset)\b|^<seg[ >]"),
    "subtitles": Format("", "srt vtt", r"\AWEBVTT\b|\A\[Script Info\]|^\d+:\d\d[:,.\d]* *--> *\d+:\d\d"),
    "a gettext catalogue": Format("", "", r'^msgstr "'),
}
