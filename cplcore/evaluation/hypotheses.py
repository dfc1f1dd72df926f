"""What is read beside a corpus: further references, and other systems' outputs."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from cplcore.corpus.bad_sources import with_bad_sources_emptied
from cplcore.corpus.corpus import Corpus, Sentence, place_in_documents, with_references
from cplcore.corpus.formats import JSON, SGML, XML
from cplcore.corpus.formats.json_rows import read_json_outputs
from cplcore.corpus.formats.segment import Segment
from cplcore.corpus.kinds import file_kind, read_document_ids, read_plain_lines
from cplcore.corpus.languages import same_language
from cplcore.corpus.reading import as_corpus, read_corpora
from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.runtime.files import StrPath
from cplcore.runtime.text import PARQUET, read_lines
from cplcore.settings import CorpusFiles

_BETWEEN_DOCUMENTS = ("", "<d>")


def _has_rows(path: Path) -> bool:
    return file_kind(path) in (JSON, PARQUET)


def _last_text(lines: Sequence[str]) -> int:
    return max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)


def _without_source(references: Sequence[Path], outputs: Sequence[Path], files: CorpusFiles) -> list[Sentence]:
    """The first reference as a corpus. A line that is blank or `<d>` in every file parts two documents."""
    paths, docs = [*references, *outputs], files.docs
    columns = [list(read_plain_lines(path, files.encoding if path in references else None)) for path in paths]
    if docs:
        paths, columns = [*paths, docs], [*columns, list(read_document_ids(docs, files.encoding))]
    for path, lines in zip(paths, columns, strict=True):
        if _last_text(lines) > len(columns[0]) or len(lines) < _last_text(columns[0]):
            raise UserError(f"{path} has {len(lines)} lines, but {paths[0]} has {len(columns[0])}")
    segments, breaks, parted = [], 0, False
    for line, row in enumerate(zip_longest(*columns, fillvalue=""), 1):
        if all(text.strip() in _BETWEEN_DOCUMENTS for text in row):
            breaks += 1
        elif docs and not row[-1]:
            raise UserError(f"{docs}:{line}: no document id")
        else:
            segments.append(Segment(row[-1] if docs else str(breaks + 1), "", row[0], line))
            parted = breaks > 0  # blank lines after the last segment part nothing
    if not segments:
        raise UserError(f"{paths[0]}: the file is empty")
    rows = with_bad_sources_emptied(segments, paths[0])
    return place_in_documents(row if parted or docs else row._replace(doc=None) for row in rows)


def _of_selected_rows(lines: Sequence[str], sentences: Corpus) -> list[str] | None:
    """Where the languages selected some of a file's rows, and there is a line for every row."""
    files = sentences.files
    if files.data and files.languages and len(lines) > len(sentences):
        with suppress(UserError):  # some files cannot be read without the languages
            whole = as_corpus(files.without_languages(), {})
            selected = as_corpus(whole, files.asked.languages)
            if len(lines) == len(whole) and [(s.src, s.ref) for s in selected] == [(s.src, s.ref) for s in sentences]:
                by_name = {sentence.name: line for sentence, line in zip(whole, lines, strict=True)}
                return [by_name[sentence.name] for sentence in selected]
    return None


def _aligned_lines(path: Path, sentences: Corpus, encoding: str | None = None) -> list[str]:
    """A line for each sentence, from a file that has just those, or also the lines between the corpus's documents."""
    lines, corpus = list(read_plain_lines(path, encoding)), sentences.name
    if len(lines) == len(sentences):
        return lines
    wanted = [sentence.line for sentence in sentences if sentence.line]
    its_encoding = sentences.files.encoding if sentences.files.data or sentences.files.ref else None
    originals = list(read_lines(corpus, its_encoding)) if wanted and isinstance(corpus, Path) else []
    keeps_breaks, stray = bool(wanted) and len(lines) >= wanted[-1] and _last_text(lines) <= len(originals), None
    if keeps_breaks:
        between = sorted(set(range(1, _last_text(lines) + 1)) - set(wanted))
        stray = next((n for n in between if lines[n - 1].strip() not in ("", originals[n - 1].strip())), None)
        if not stray:
            return [lines[line - 1] for line in wanted]
    if not wanted and (selected := _of_selected_rows(lines, sentences)):
        return selected
    if not wanted and len(lines) == sum(sentence.segment.has_text for sentence in sentences):  # none for an empty row
        rest = iter(lines)
        return [next(rest) if sentence.segment.has_text else "" for sentence in sentences]
    if _last_text(lines) <= len(sentences) < len(lines):
        return lines[: len(sentences)]
    if wanted and stray and stray < wanted[-1]:
        raise UserError(f"{path}:{stray}: text on a line that parts two documents in {corpus}")
    also = f" in {len(originals)} lines" if len(originals) > len(sentences) else ""
    raise UserError(f"{path} has {len(lines)} lines, but {corpus} has {len(sentences)} segments{also}")


def _aligned_rows(path: Path, sentences: Corpus) -> list[str]:
    """By document where both files name theirs, and else in order."""
    outputs, corpus = place_in_documents(read_json_outputs(path, sentences.files)), sentences.name
    names_documents = sentences[0].doc is not None and (sentences.files.docs or sentences[0].line is None)
    if sentences.files.data not in (None, corpus):  # several files, whose documents have been renamed
        names_documents = False
    if names_documents and outputs and outputs[0].doc is not None:
        by_name, docs = {output.name: output for output in outputs}, {sentence.doc for sentence in sentences}
        if missing := next((sentence for sentence in sentences if sentence.name not in by_name), None):
            raise UserError(f"{path} has no output for segment {missing.index + 1} of the document {missing.doc!r}")
        # A second run of a document, `id~2`, is no other document.
        if others := sum(docs.isdisjoint([one.doc, str(one.doc).rpartition("~")[0]]) for one in outputs):
            log.warning("%s: skipped %d of %d rows, whose documents are not in %s", path, others, len(outputs), corpus)
        if len(outputs) - others == len(sentences):
            outputs = [by_name[sentence.name] for sentence in sentences]
    if len(outputs) != len(sentences):
        raise UserError(f"{path} has {len(outputs)} outputs, but {corpus} has {len(sentences)} segments")
    for number, (sentence, output) in enumerate(zip(sentences, outputs, strict=True), 1):
        if sentence.src and output.src and sentence.src.split() != output.src.split():
            raise UserError(
                f"{path}: segment {number} has the source {output.src[:40]!r}, which {corpus} has not there"
            )
        for stated, own in zip(output.direction, sentence.direction, strict=True):
            if stated and own and not same_language(stated, own):
                raise UserError(f"{path}: segment {number} names the language {stated}, but {corpus} has {own} there")
    return [output.ref or "" for output in outputs]


def read_aligned(path: Path, corpus: Corpus) -> list[str]:
    """A system's output for each sentence."""
    return _aligned_rows(path, corpus) if _has_rows(path) else _aligned_lines(path, corpus)


def aligned_outputs(name: str, given: StrPath | Iterable[str], test_set: Corpus) -> list[str]:
    texts = read_aligned(Path(given), test_set) if isinstance(given, str | os.PathLike) else list(given)
    if len(texts) != len(test_set):
        raise UserError(f"{name} has {len(texts)} translations, but {test_set.name} has {len(test_set)} segments")
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{name}: each translation must be a string")
    return texts


def _further_reference(path: Path, corpus: Corpus) -> Sequence[str | None]:
    if corpus.files.data and file_kind(corpus.files.data) in (XML, SGML):
        return [sentence.ref for sentence in as_corpus(corpus.files.part(CorpusFiles, ref=path), {})]
    lines = zip(corpus, _aligned_lines(path, corpus, corpus.files.encoding), strict=True)
    return [line if sentence.src or sentence.ref is not None else None for sentence, line in lines]  # an emptied row


def read_test_set(
    corpora: Sequence[CorpusFiles],
    languages: dict[str, str],
    further_references: Sequence[Path],
    outputs: Sequence[Path],
) -> Corpus:
    """Without a source file, the references and the outputs tell where the documents part."""
    in_lines = [path for path in outputs if not _has_rows(path)]
    if (files := corpora[0]).data:
        corpus = read_corpora(corpora, languages)
    elif files.ref:
        corpus = Corpus(_without_source([files.ref, *further_references], in_lines, files), files)
    elif in_lines:
        segments = _without_source([], in_lines, files)
        corpus = Corpus(with_references(segments, [None] * len(segments)), files)
        corpus.name, corpus.has_sources = in_lines[0], False
    else:
        raise UserError(f"{outputs[0]} has rows, so --hyp needs their corpus as --data")
    corpus.further_references = [_further_reference(path, corpus) for path in further_references]
    return corpus


def system_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name; its whole path where two files share a name, and a number where a path is given again."""
    owners, seen = Counter(path.name for path in set(paths)), Counter[Path]()
    names = []
    for path in paths:
        seen[path] += 1
        name = (path.name if path.name and owners[path.name] == 1 else str(path)).encode(errors="replace").decode()
        names.append(name if seen[path] == 1 else f"{name} #{seen[path]}")
    return names


def name_systems(paths: list[Path], baseline: Path | None) -> tuple[dict[str, Path], str | None]:
    """By name, and the baseline's name. It is one of `paths`, by name or path, or else a further system."""
    systems = dict(zip(system_names(paths), paths, strict=True))
    if baseline is None:
        return systems, None
    for name, path in systems.items():
        if path.samefile(baseline) if path.exists() and baseline.exists() else name == str(baseline):
            return systems, name
    if not baseline.exists():
        hint = did_you_mean(str(baseline), systems)
        raise UserError(f"--baseline {baseline} is no file or folder, and no name of one in --hyp{hint}")
    return name_systems([baseline, *paths], baseline)
