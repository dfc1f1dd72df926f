"""`cpl corpus`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from cplcore.cli.download import fetch, is_url
from cplcore.cli.job import LockedFolder
from cplcore.cli.options import CorpusOptions
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.reading import read_segments
from cplcore.corpus.settings import CorpusFiles
from cplcore.corpus.split import CorpusCounts, count_leaks, split_corpus
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import json_line, write_lines
from cplcore.runtime.ranks import Ranks


def _as_json(row: Segment) -> str:
    return json_line({"doc": row.doc, "src": row.src, "ref": row.ref})


def _write_split(corpus: CorpusFiles, options: CorpusOptions, out: Path) -> None:
    sizes = {"sft": options.sft_sentences, "preference": options.preference_docs, "test": options.test_docs}
    splits, counts = split_corpus(corpus, sizes), {name: CorpusCounts() for name in sizes}
    with LockedFolder(options, "corpus", Ranks()) as folder:
        folder.claim([f"{name}.jsonl" for name in splits])
        for name, rows in splits.items():
            write_lines(out / f"{name}.jsonl", map(_as_json, counts[name].count(rows)))
            log.info("%s: %s", out / f"{name}.jsonl", counts[name])
        folder.record({}, counts={name: asdict(own) for name, own in counts.items()}, leaks=count_leaks(splits))
    if options.stats:
        print(json.dumps(folder.recorded["counts"], indent=2))


def run(options: CorpusOptions) -> None:
    path = fetch(options.data) if is_url(options.data) else Path(options.data)
    corpus, counts = options.part(CorpusFiles, data=path), CorpusCounts()
    if options.out:
        return _write_split(corpus, options, options.out)
    for row in counts.count(read_segments(corpus)):
        if not options.stats:
            sys.stdout.buffer.write(f"{_as_json(row)}\n".encode())  # UTF-8, whatever the locale
    sys.stdout.flush()
    if not counts.segments:
        raise UserError(f"{path}: the corpus is empty")
    if options.stats:
        print(json.dumps(asdict(counts), indent=2))
    else:
        log.info("%s: %s", path, counts)
