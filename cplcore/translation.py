"""Translating a corpus, and writing the result to one file, which may be a link, a pipe, or hold a person's text."""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from cplcore.corpus.corpus import Corpus, Sentence
from cplcore.corpus.prose import Prose, as_running_text, is_text_file
from cplcore.decoding.generator import Generator
from cplcore.evaluation.reranking import (
    generator_for,
    load_qe_metric,
    rerank_by_probability,
    rerank_by_quality,
    usable_conditions,
)
from cplcore.metrics.rules import placeholders
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import atomic_file, backup_name, naming_write_errors, sync
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line, read_lines
from cplcore.settings import TranslateSettings

_DESCRIPTOR_FOLDERS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


def translate_corpus(
    model: Model, corpus: Corpus, settings: TranslateSettings, journal: Journal, generator: Generator | None = None
) -> list[str]:
    """Return a translation of each segment, or with `split_sentences`, of each piece of prose.

    A caller that keeps one `generator` for many calls never tries a failed CUDA graph again.
    """
    settings = settings.with_defaults(model.prompting.languages_and_termbase)
    segments: Sequence[Sentence] = corpus
    if settings.split_sentences:
        direction = model.prompting.direction
        segments = as_running_text(corpus, direction) if is_text_file(corpus) else corpus
        prose = Prose(segments, direction)
        sentences = corpus.with_sentences(prose.sentences)
        texts = prose.joined(_translate_sentences(model, sentences, settings, journal, generator))
    else:
        texts = _translate_sentences(model, corpus, settings, journal, generator)
    lost = [
        str(number if settings.split_sentences else segment.line or number)
        for number, (segment, text) in enumerate(zip(segments, texts, strict=True), 1)
        if placeholders(segment.src) - placeholders(text)
    ]
    if lost:
        log.warning("a placeholder, tag or URL of the source is missing in these output lines: %s", ", ".join(lost))
    return texts


def _translate_sentences(
    model: Model, corpus: Corpus, settings: TranslateSettings, journal: Journal, generator: Generator | None
) -> list[str]:
    """Translate under one condition, or under both to keep the better."""
    if not corpus:
        return []
    generator = generator or generator_for(model, settings, corpus)
    conditions = usable_conditions(model, corpus, settings)
    qe_metric = load_qe_metric(settings, model.ranks, corpus) if settings.rerank == "qe" else None
    model.check_kernels()
    outputs = generator.translate(corpus, conditions if settings.rerank else conditions[-1:], journal)
    kept = outputs[conditions[-1]]
    if qe_metric:
        kept = rerank_by_quality(qe_metric, corpus, outputs, journal)
    elif settings.rerank:
        kept = rerank_by_probability(model, corpus, outputs, journal)
    return [output.text for output in kept]


# ---- The output file ----


def translate_to_file(model: Model, corpus: Corpus, settings: TranslateSettings, out: Path) -> list[str]:
    """Translate and write `out`, with a journal beside it from which a stopped run resumes."""
    require_writable(out)
    inputs = corpus.files.data, corpus.files.ref, corpus.files.docs
    if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"this would overwrite {out}, which the corpus was read from")
    model.ranks.on_main(lambda: _restrict_journal_access(out))
    journal = Journal(journal_folder(out), model.ranks)
    texts = translate_corpus(model, corpus, settings, journal)
    model.ranks.on_main(lambda: _write_output(out, _output_lines(corpus, texts, settings.split_sentences)))
    journal.discard()
    return texts


def require_writable(out: Path) -> None:
    if out.is_dir():
        raise UserError(f"--out {out} must be a file, but is a folder")
    if out.exists() and not os.access(out, os.W_OK):
        raise UserError(f"cannot write {out}: it is read-only")


def journal_folder(out: Path) -> Path | None:
    return None if _is_stream(out) else out.with_name(f".{out.name}.journal")


def _is_stream(path: Path) -> bool:
    """/dev/stdout is a stream even where the shell has redirected it to a file."""
    return path.exists() and (path.parent in _DESCRIPTOR_FOLDERS or not (path.is_file() or path.is_dir()))


def _restrict_journal_access(out: Path) -> None:
    """The journal holds the same text as the file, so whoever has no access to the file gets none to the journal."""
    if (folder := journal_folder(out)) and out.exists():
        denied = sum(bits for bits in (stat.S_IRWXG, stat.S_IRWXO) if not out.stat().st_mode & bits)
        with naming_write_errors(folder):
            folder.mkdir(exist_ok=True)
            if (mode := folder.stat().st_mode) & denied:
                folder.chmod(mode & ~denied)


def _output_lines(corpus: Corpus, texts: list[str], split_sentences: bool) -> list[str]:
    """Put each translation on its source's line, so that the lines between a text file's documents stay."""
    if split_sentences and is_text_file(corpus):
        return texts
    texts = list(map(one_line, texts))
    if not (corpus.files.data and corpus.is_whole and corpus[0].line):
        return texts
    by_line = {sentence.line: text for sentence, text in zip(corpus, texts, strict=True)}
    source_lines = read_lines(corpus.files.data, corpus.files.encoding)
    return [by_line.get(number, line.strip()) for number, line in enumerate(source_lines, 1)]


def _write_output(out: Path, lines: Iterable[str]) -> None:
    """A file that exists is backed up and then written in place, which keeps its links, its owner and its mode."""
    content = "".join(line + "\n" for line in lines).encode()
    with naming_write_errors(out):
        if _is_stream(out):
            with out.open("ab") as stream:
                stream.write(content)
        elif out.exists():
            if (old_content := out.read_bytes()) not in (content, b""):
                backup = backup_name(out)
                with atomic_file(backup) as temporary:
                    temporary.touch(out.stat().st_mode & 0o777)
                    temporary.write_bytes(old_content)
                log.info("what %s held is now in %s", out, backup)
            out.write_bytes(content)
            sync(out)
        else:
            with atomic_file(Path(os.path.realpath(out))) as temporary:
                temporary.write_bytes(content)
