"""What `cpl corpus` writes: a corpus as it was read, its statistics, or its split."""

import json
import sys
from dataclasses import asdict
from itertools import chain
from typing import Any

from cplcore.corpus.counts import CorpusCounts, count_leaks
from cplcore.corpus.directions import direction_by_name, with_reverses
from cplcore.corpus.formats.columns import is_taken
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.reading import labelled_parts
from cplcore.corpus.split import split_corpora
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import json_line
from cplcore.runtime.run_folder import RunFolder
from cplcore.settings import CorpusFiles


def _as_row(segment: Segment) -> dict[str, Any]:
    return {"doc": segment.doc, "src": segment.src, "ref": segment.ref, **segment.direction.languages}


def _with_fields(segment: Segment) -> str:
    """A split keeps the other columns, for a prompt file to name."""
    return json_line(_as_row(segment) | {name: value for name, value in segment.fields.items() if not is_taken(name)})


def write_split(corpora: list[CorpusFiles], sizes: dict[str, int], folder: RunFolder) -> None:
    assert folder.path
    splits = split_corpora(corpora, sizes)
    counts, known = {name: CorpusCounts() for name in splits}, corpora[0].direction
    if len(corpora) == 1:  # the rows of several have their languages already
        known = known.or_else(direction_by_name(corpora[0], known))
        splits = {
            name: [row._replace(direction=row.direction.or_else(known)) for row in own] for name, own in splits.items()
        }
    folder.claim([f"{name}.jsonl" for name in splits])
    for name, rows in splits.items():
        folder.write([(f"{name}.jsonl", map(_with_fields, counts[name].count(rows)))])
        log.info("%s: %s", folder.path / f"{name}.jsonl", counts[name])
    folder.save_record(counts={name: asdict(own) for name, own in counts.items()}, leaks=count_leaks(splits))


def print_corpus(corpora: list[CorpusFiles], both_directions: bool, only_statistics: bool) -> None:
    segments, counts = chain.from_iterable(labelled_parts(corpora)), CorpusCounts()
    for segment in counts.count(with_reverses(segments) if both_directions else segments):
        if not only_statistics:
            sys.stdout.buffer.write(f"{json_line(_as_row(segment))}\n".encode())  # UTF-8, whatever the locale
    sys.stdout.flush()
    name = ", ".join(dict.fromkeys(str(files.data) for files in corpora))
    if not counts.segments:
        raise UserError(f"{name}: the corpus is empty")
    if only_statistics:
        print(json.dumps(asdict(counts), indent=2))
    else:
        log.info("%s: %s", name, counts)
