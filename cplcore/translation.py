"""Translating a corpus, and the one file that holds the result. It may be a link, a pipe, or a person's own text."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from cplcore.corpus.corpus import Corpus
from cplcore.corpus.prose import Prose, as_running_text, is_text_file
from cplcore.evaluation.mbr import generator_for
from cplcore.evaluation.reranking import by_probability, by_quality, chosen, quality_estimator, require_both
from cplcore.model.model import Model
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import atomic_file, backup_name, naming_write_errors, sync
from cplcore.runtime.journal import Journal
from cplcore.runtime.text import one_line, read_lines
from cplcore.settings import TranslateSettings


def _require_replaceable(out: Path, corpus: Corpus) -> None:
    require_writable(out)
    inputs = corpus.files.data, corpus.files.ref, corpus.files.docs
    if out.exists() and any(path and path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"this would overwrite {out}, which the corpus was read from")


def _in_place(corpus: Corpus, texts: list[str]) -> list[str]:
    """Each on its source's line, so that the blank lines and marks between a text file's documents stay."""
    if not (corpus.files.data and corpus.is_whole and corpus[0].line):
        return texts
    by_line = {sentence.line: text for sentence, text in zip(corpus, texts, strict=True)}
    lines = read_lines(corpus.files.data, corpus.files.encoding)
    return [by_line.get(line, between.strip()) for line, between in enumerate(lines, 1)]


def _translations(model: Model, corpus: Corpus, settings: TranslateSettings, journal: Journal) -> list[str]:
    if not corpus:
        return []
    generator = generator_for(model, settings, corpus)
    conditions = model.conditions_for(corpus, settings, needs_both=bool(settings.rerank))
    if settings.rerank:
        require_both(conditions, corpus)
    estimator = quality_estimator(settings, model.ranks, corpus) if settings.rerank == "qe" else None
    model.check_kernels()
    outputs = generator.translate(corpus, conditions if settings.rerank else conditions[-1:], journal)
    kept = outputs[conditions[-1]]
    if estimator:
        kept = chosen(outputs, by_quality(estimator, corpus, outputs, journal))
    elif settings.rerank:
        kept = chosen(outputs, by_probability(model, corpus, outputs, journal))
    return [output.text for output in kept]


def _by_sentences(model: Model, corpus: Corpus, settings: TranslateSettings, journal: Journal) -> list[str]:
    usual = model.prompting.direction
    prose = Prose(as_running_text(corpus, usual) if is_text_file(corpus) else corpus, usual)
    sentences = corpus.with_sentences(prose.sentences)
    return prose.joined(_translations(model, sentences, settings, journal))


def _lines(corpus: Corpus, texts: list[str], split_sentences: bool) -> list[str]:
    if split_sentences and is_text_file(corpus):
        return texts
    return _in_place(corpus, list(map(one_line, texts)))


def translate_corpus(model: Model, corpus: Corpus, settings: TranslateSettings, journal: Journal) -> list[str]:
    """Return one translation of each sentence: under one condition, or the better of both."""
    settings = settings.with_defaults(model.prompting.languages)
    return (_by_sentences if settings.split_sentences else _translations)(model, corpus, settings, journal)


def translate_to_file(model: Model, corpus: Corpus, settings: TranslateSettings, out: Path) -> list[str]:
    """Translate and write `out`, with a journal beside it from which a stopped run resumes."""
    _require_replaceable(out, corpus)
    model.ranks.on_main(lambda: hide_journal(out))
    journal = Journal(journal_folder(out), model.ranks)
    texts = translate_corpus(model, corpus, settings, journal)
    model.ranks.on_main(lambda: write_through(out, _lines(corpus, texts, settings.split_sentences)))
    journal.discard()
    return texts


_OF_DESCRIPTORS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


def is_stream(path: Path) -> bool:
    """/dev/stdout is one even where the shell has led it to a file."""
    return path.exists() and (path.parent in _OF_DESCRIPTORS or not (path.is_file() or path.is_dir()))


def journal_folder(path: Path) -> Path | None:
    return None if is_stream(path) else path.with_name(f".{path.name}.journal")


def require_writable(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"--out {path} must be a file, but is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"cannot write {path}: it is read-only")


def hide_journal(path: Path) -> None:
    """It holds the same text as the file, so who cannot read the one cannot open the other."""
    if (folder := journal_folder(path)) and path.exists():
        shut = sum(who for who in (stat.S_IRWXG, stat.S_IRWXO) if not path.stat().st_mode & who)
        with naming_write_errors(folder):
            folder.mkdir(exist_ok=True)
            if (mode := folder.stat().st_mode) & shut:
                folder.chmod(mode & ~shut)


def _keep_old_text(path: Path, new: bytes) -> None:
    if (old := path.read_bytes()) in (new, b""):
        return
    copy = backup_name(path)
    with atomic_file(copy) as partial:
        partial.touch(path.stat().st_mode & 0o777)
        partial.write_bytes(old)
    log.info("what %s held is now in %s", path, copy)


def write_through(path: Path, lines: Iterable[str]) -> None:
    """What is there already is written in place, which keeps its links, its owner and its mode."""
    text = "".join(line + "\n" for line in lines).encode()
    with naming_write_errors(path):
        if is_stream(path):
            with path.open("ab") as stream:
                stream.write(text)
        elif path.exists():
            _keep_old_text(path, text)
            path.write_bytes(text)
            sync(path)
        else:
            with atomic_file(Path(os.path.realpath(path))) as partial:
                partial.write_bytes(text)
