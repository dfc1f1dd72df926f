"""Reading the files that go with a corpus, segment by segment: systems' outputs, and further references."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from cplcore.corpus.corpus import (
    Corpus,
    Segment,
    Sentence,
    place_in_documents,
    with_bad_sources_emptied,
    with_references,
)
from cplcore.corpus.formats import JSON, SGML, XML, detect_format, read_document_ids, read_plain_lines
from cplcore.corpus.json_rows import read_json_outputs
from cplcore.corpus.languages import same_language
from cplcore.corpus.reading import as_corpus, read_corpora
from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import PARQUET, read_lines
from cplcore.settings import CorpusFiles

_DOCUMENT_BREAKS = ("", "<d>")

# ---- The systems' names ----


def system_names(paths: Sequence[Path]) -> list[str]:
    """Name each file: by its whole path if another has the same name, and with a number if it is given again."""
    files_by_name, seen = Counter(path.name for path in set(paths)), Counter[Path]()
    names = []
    for path in paths:
        seen[path] += 1
        name = path.name if path.name and files_by_name[path.name] == 1 else str(path)
        name = name.encode(errors="replace").decode()
        names.append(name if seen[path] == 1 else f"{name} #{seen[path]}")
    return names


def name_systems(paths: list[Path], baseline: Path | None) -> tuple[dict[str, Path], str | None]:
    """Return the systems by name, and the baseline's name. A baseline that is none of `paths` is a further system."""
    systems = dict(zip(system_names(paths), paths, strict=True))
    if baseline is None:
        return systems, None
    for name, path in systems.items():
        is_baseline = path.samefile(baseline) if path.exists() and baseline.exists() else name == str(baseline)
        if is_baseline:
            return systems, name
    if not baseline.exists():
        hint = did_you_mean(str(baseline), systems)
        raise UserError(f"--baseline {baseline} is no file or folder, and no name of one in --hyp{hint}")
    return name_systems([baseline, *paths], baseline)


# ---- Their outputs ----


def aligned_outputs(name: str, system: StrPath | Iterable[str], corpus: Corpus) -> list[str]:
    """Return a system's output for each sentence, from its file or its texts."""
    if isinstance(system, str | os.PathLike):
        path = Path(system)
        texts = _aligned_rows(path, corpus) if _has_rows(path) else _aligned_lines(path, corpus)
    else:
        texts = list(system)
    if len(texts) != len(corpus):
        raise UserError(f"{name} has {len(texts)} translations, but {corpus.name} has {len(corpus)} segments")
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name}: each translation must be a string")
    return texts


def _has_rows(path: Path) -> bool:
    return detect_format(path) in (JSON, PARQUET)


def _aligned_rows(path: Path, corpus: Corpus) -> list[str]:
    """Match a file's rows to the sentences: by document if both sides name their documents, or else in order."""
    outputs, name = place_in_documents(read_json_outputs(path, corpus.files)), corpus.name
    has_document_ids = corpus[0].doc is not None and (corpus.files.docs or corpus[0].line is None)
    is_one_file = corpus.files.data in (None, name)  # the documents of several files have been renamed
    if has_document_ids and is_one_file and outputs and outputs[0].doc is not None:
        by_name, docs = {output.name: output for output in outputs}, {sentence.doc for sentence in corpus}
        if missing := next((sentence for sentence in corpus if sentence.name not in by_name), None):
            raise UserError(f"{path} has no output for segment {missing.index + 1} of the document {missing.doc!r}")
        # A document id that comes again later is read as `id~2`, and is no unknown document.
        if skipped := sum(docs.isdisjoint([output.doc, str(output.doc).rpartition("~")[0]]) for output in outputs):
            log.warning("%s: skipped %d of %d rows, whose documents are not in %s", path, skipped, len(outputs), name)
        if len(outputs) - skipped == len(corpus):
            outputs = [by_name[sentence.name] for sentence in corpus]
    if len(outputs) != len(corpus):
        raise UserError(f"{path} has {len(outputs)} outputs, but {name} has {len(corpus)} segments")
    for number, (sentence, output) in enumerate(zip(corpus, outputs, strict=True), 1):
        if sentence.src and output.src and sentence.src.split() != output.src.split():
            raise UserError(f"{path}: segment {number} has the source {output.src[:40]!r}, which {name} has not there")
        for stated, actual in zip(output.direction, sentence.direction, strict=True):
            if stated and actual and not same_language(stated, actual):
                raise UserError(f"{path}: segment {number} names the language {stated}, but {name} has {actual} there")
    return [output.ref or "" for output in outputs]


def _aligned_lines(path: Path, corpus: Corpus, encoding: str | None = None) -> list[str]:
    """Match a text file's lines to the sentences, by the first layout that fits."""
    lines = list(read_plain_lines(path, encoding))
    if len(lines) == len(corpus):
        return lines
    line_numbers = [sentence.line for sentence in corpus if sentence.line]
    last_text, corpus_lines, stray_line = _last_text_line(lines), [], None
    if line_numbers:  # the corpus is plain text too, and the file may keep the lines between its documents
        if isinstance(corpus.name, Path):
            corpus_encoding = corpus.files.encoding if corpus.files.data or corpus.files.ref else None
            corpus_lines = list(read_lines(corpus.name, corpus_encoding))
        if len(lines) >= line_numbers[-1] and last_text <= len(corpus_lines):
            breaks = sorted(set(range(1, last_text + 1)) - set(line_numbers))
            stray_line = next(
                (n for n in breaks if lines[n - 1].strip() not in ("", corpus_lines[n - 1].strip())), None
            )
            if not stray_line:
                return [lines[number - 1] for number in line_numbers]
    elif selected := _lines_of_selected_rows(lines, corpus):
        return selected
    elif len(lines) == sum(sentence.segment.has_text for sentence in corpus):  # it has no lines for empty rows
        remaining = iter(lines)
        return [next(remaining) if sentence.segment.has_text else "" for sentence in corpus]
    if last_text <= len(corpus) < len(lines):  # it ends in surplus blank lines
        return lines[: len(corpus)]
    if stray_line and stray_line < line_numbers[-1]:
        raise UserError(f"{path}:{stray_line}: text on a line that parts two documents in {corpus.name}")
    in_lines = f" in {len(corpus_lines)} lines" if len(corpus_lines) > len(corpus) else ""
    raise UserError(f"{path} has {len(lines)} lines, but {corpus.name} has {len(corpus)} segments{in_lines}")


def _last_text_line(lines: Sequence[str]) -> int:
    return max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)


def _lines_of_selected_rows(lines: Sequence[str], corpus: Corpus) -> list[str] | None:
    """If language options selected some of a file's rows, and there is a line for every row, return those rows'."""
    files = corpus.files
    if files.data and files.languages and len(lines) > len(corpus):
        with suppress(UserError):  # some files cannot be read without the languages
            whole = as_corpus(files.without_languages(), {})
            selected = as_corpus(whole, files.given_direction.languages)
            if len(lines) == len(whole) and [(s.src, s.ref) for s in selected] == [(s.src, s.ref) for s in corpus]:
                by_name = {sentence.name: line for sentence, line in zip(whole, lines, strict=True)}
                return [by_name[sentence.name] for sentence in selected]
    return None


# ---- The test set ----


def read_test_set(
    corpora: Sequence[CorpusFiles],
    languages: dict[str, str],
    further_references: Sequence[Path],
    outputs: Sequence[Path],
) -> Corpus:
    """Read the corpus with its further references. Without a source file, the other files give its segments."""
    files, text_outputs = corpora[0], [path for path in outputs if not _has_rows(path)]
    if files.data:
        corpus = read_corpora(corpora, languages)
    elif files.ref:
        corpus = Corpus(_sentences_without_sources([files.ref, *further_references], text_outputs, files), files)
    elif text_outputs:
        sentences = _sentences_without_sources([], text_outputs, files)
        corpus = Corpus(with_references(sentences, [None] * len(sentences)), files)
        corpus.name, corpus.has_sources = text_outputs[0], False
    else:
        raise UserError(f"{outputs[0]} has rows, so --hyp needs their corpus as --data")
    corpus.further_references = [_read_further_reference(path, corpus) for path in further_references]
    return corpus


def _sentences_without_sources(
    references: Sequence[Path], outputs: Sequence[Path], files: CorpusFiles
) -> list[Sentence]:
    """Read the first file's lines as references. A line that is blank or `<d>` in every file ends a document."""
    paths, docs = [*references, *outputs], files.docs
    columns = [list(read_plain_lines(path, files.encoding if path in references else None)) for path in paths]
    if docs:
        paths, columns = [*paths, docs], [*columns, list(read_document_ids(docs, files.encoding))]
    for path, lines in zip(paths, columns, strict=True):
        if _last_text_line(lines) > len(columns[0]) or len(lines) < _last_text_line(columns[0]):
            raise UserError(f"{path} has {len(lines)} lines, but {paths[0]} has {len(columns[0])}")
    segments, breaks, has_documents = [], 0, False
    for line, row in enumerate(zip_longest(*columns, fillvalue=""), 1):
        if all(text.strip() in _DOCUMENT_BREAKS for text in row):
            breaks += 1
        elif docs and not row[-1]:
            raise UserError(f"{docs}:{line}: no document id")
        else:
            segments.append(Segment(row[-1] if docs else str(breaks + 1), "", row[0], line))
            has_documents = bool(docs or breaks)  # blank lines after the last segment do not count
    if not segments:
        raise UserError(f"{paths[0]}: the file is empty")
    rows = with_bad_sources_emptied(segments, paths[0])
    return place_in_documents(row if has_documents else row._replace(doc=None) for row in rows)


def _read_further_reference(path: Path, corpus: Corpus) -> Sequence[str | None]:
    if corpus.files.data and detect_format(corpus.files.data) in (XML, SGML):
        return [sentence.ref for sentence in as_corpus(corpus.files.part(CorpusFiles, ref=path), {})]
    lines = zip(corpus, _aligned_lines(path, corpus, corpus.files.encoding), strict=True)
    # A row that the corpus's reader emptied gets no further reference either.
    return [line if sentence.src or sentence.ref is not None else None for sentence, line in lines]
