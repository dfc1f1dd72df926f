"""Documents written in each corpus format, by writers that share no code with the readers."""

import csv
import io
import json
import zipfile
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from cplcore.corpus.reading import read_segments
from cplcore.settings import CorpusFiles

# Model-written.
DOCUMENTS = [
    [('"Stop," she said.', "„Halt“, sagte sie."), ("One; two\u2028three", "Eins; zwei\u2028drei")],
    [('He said "a < b', 'Er sagte "a < b'), ("Fish & chips", "Fisch & Pommes"), ("Bye", "Tschüß")],
]
ROWS = [(number, *pair) for number, document in enumerate(DOCUMENTS) for pair in document]

CASES = Path(__file__).parent / "reader_cases"  # model-written
GATE, WINTER = ("The gate is open.", "Das Tor ist offen."), ("It was shut all winter.", "Es war den ganzen Winter zu.")


def _rows(documents):
    return [(f"d{number}", *pair) for number, document in enumerate(documents) for pair in document]


def _lines(lines):
    return "".join(line + "\n" for line in lines)


def _table(documents, header, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *_rows(documents)])
    return text.getvalue()


def _sides(documents, before, between):
    src, ref = (between.join(before + _lines(p[side] for p in document) for document in documents) for side in (0, 1))
    return {"data": ("c.en", src), "ref": ("c.de", ref)}


def _segs(document, side):
    return _lines(f'<seg id="{n}">{escape(pair[side])}</seg>' for n, pair in enumerate(document, 1))


def _iwslt(documents, side, tag):
    docs = "".join(f'<doc docid="d{n}"><title>T</title>\n{_segs(d, side)}</doc>' for n, d in enumerate(documents))
    side = f'<{tag} srclang="english" trglang="german">{docs}</{tag}>'
    return f'<?xml version="1.0" encoding="UTF-8"?><mteval>{side}</mteval>\n'


def _sgml(documents, side, tag):
    """Escape only what would be misread."""
    segs = (_segs(d, side).replace("&lt;", "<").replace("&gt;", ">").replace("&amp; ", "& ") for d in documents)
    docs = "".join(f'<DOC docid="d{n}&x" genre=news>\n<p>\n{body}</p>\n</DOC>\n' for n, body in enumerate(segs))
    return f'<{tag} setid="t" srclang="any">\n{docs}</{tag}>\n'


def _wmt(documents):
    doc = '<doc id="d{}"><src lang="en"><p>{}</p></src><ref lang="de"><p>{}</p></ref></doc>'
    return _lines(
        ["<dataset>", *(doc.format(n, _segs(d, 0), _segs(d, 1)) for n, d in enumerate(documents)), "</dataset>"]
    )


def _json(documents):
    return [{"id": 7, "doc": doc, "translation": {"de": ref, "en": src}} for doc, src, ref in _rows(documents)]


def _jsonl(documents):
    rows = (dict(zip(("doc", "src", "ref"), row, strict=True)) for row in _rows(documents))
    return _lines(json.dumps(row, ensure_ascii=False) for row in rows)


# For each format: documents -> {option: (file name, text)}
FORMATS = {
    "blank lines": lambda d: _sides(d, "", "\n"),
    "marks": lambda d: _sides(d, "<d>\n", ""),
    "talk tags": lambda d: _sides(d, "<url>u</url>\n<title>T</title>\n", ""),
    "ids": lambda d: _sides(d, "", "") | {"docs": ("c.docs", _lines(f"news\t{row[0]}" for row in _rows(d)))},
    "news commentary": lambda d: {
        "data": ("nc-v18.de-en.tsv", "\t\n".join(_lines(f"{r}\t{s}" for s, r in x) for x in d))
    },
    "jsonl": lambda d: {"data": ("c.jsonl", _jsonl(d))},
    "json": lambda d: {"data": ("c.json", json.dumps(_json(d), indent=1) + "\n")},
    "csv": lambda d: {"data": ("c.csv", _table(d, ["doc", "src", "ref"]))},
    "semicolons": lambda d: {"data": ("c.csv", _table(d, ["Doc ID", "English", "GERMAN"], delimiter=";"))},
    "quoted tsv": lambda d: {"data": ("c.txt", _table(d, ["document", "Source", "Target"], delimiter="\t"))},
    "raw tsv": lambda d: {"data": ("c.tsv", _lines(map("\t".join, [("doc", "en", "de"), *_rows(d)])))},
    "wmt": lambda d: {"data": ("c.xml", _wmt(d))},
    "iwslt": lambda d: {"data": ("c.en.xml", _iwslt(d, 0, "srcset")), "ref": ("c.de.xml", _iwslt(d, 1, "refset"))},
    "sgml": lambda d: {"data": ("c.en.sgm", _sgml(d, 0, "srcset")), "ref": ("c.de.sgm", _sgml(d, 1, "refset"))},
}


# How pandas saves a data frame, by the file's suffix.
SAVE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("records"))),  # with NaN
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def write(folder, files, encode=str.encode):
    for name, text in files.values():
        (folder / name).write_bytes(encode(text))
    return {option: folder / name for option, (name, _) in files.items()}


def read_documents(paths, **options):
    segments = read_segments(CorpusFiles(**paths, **options, src_lang="en", tgt_lang="de"))
    return [[(row.src, row.ref) for row in rows] for _, rows in groupby(segments, key=lambda row: row.doc)]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def with_edited_sheet(path, edit, member="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members | {member: edit(members.get(member))}).items():
            archive.writestr(name, content)
    return path


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    return path
