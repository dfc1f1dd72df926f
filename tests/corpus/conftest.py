"""Two ways to read a few lines of text as a corpus."""

import json
import os

import pytest

from cplcore import read_corpus
from tests.corpus.corpus_files import CASES, write


@pytest.fixture
def read(tmp_path):
    """`read({"name": text, ...})` takes the files as --data, --ref and --docs, and returns (doc, src, ref) rows."""

    def rows(files, **options):
        paths = write(tmp_path, dict(zip(("data", "ref", "docs"), files.items(), strict=False)), os.fsencode)
        sentences = read_corpus(**{"src_lang": "en", "tgt_lang": "de"} | paths | options)
        return [(sentence.doc, sentence.src, sentence.ref) for sentence in sentences]

    return rows


@pytest.fixture
def print_corpus(cpl, tmp_path):
    """Run `cpl corpus` on a file in `CASES`, or on a name and a text. Return the (src, ref) rows and the log."""

    def run(name, text=None, fails=False, **options):
        path = CASES / name if text is None else tmp_path / name
        if text is not None:
            path.write_text(text)
        if fails:
            return cpl.fails("corpus", path, **{"src_lang": "en", "tgt_lang": "de"} | options)
        printed = cpl("corpus", path, **{"src_lang": "en", "tgt_lang": "de"} | options)
        return [(row["src"], row["ref"]) for row in map(json.loads, printed.out.splitlines())], printed.err

    return run
