"""Post-edits: a corpus whose rows hold a machine translation and its correction. Each edited row is a pair."""

import unicodedata
from collections import Counter
from pathlib import Path

from cplcore.corpus.columns import MT_COLUMNS, POST_EDIT_COLUMNS, ColumnValues, cell_text, find_columns
from cplcore.corpus.corpus import Corpus, Sentence, normalize_column, with_references
from cplcore.corpus.formats import CSV, TABBED, TSV, detect_format, read_json_rows
from cplcore.prompts.conversations import PROMPT_KEYS, first_key
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import WORKBOOK, InMemory, first_characters
from cplcore.settings import CorpusFiles


def holds_post_edits(rows: Path | InMemory, files: CorpusFiles) -> bool:
    """Tell post-edits, for which we write the prompts, from pairs that bring their own."""
    if isinstance(rows, Path):
        if not rows.is_file():  # a pipe can be read only once
            return False
        if (name := detect_format(rows)) in (CSV, TSV, TABBED, WORKBOOK):
            return name == WORKBOOK or not first_characters(rows).startswith(("[", "{"))
    where, row = next(read_json_rows(rows), ("", {}))
    if not any(normalize_column(key) in MT_COLUMNS for key in row) or first_key(row, ["chosen_prompt", "x_win"]):
        return False
    if "rejected" not in row:
        return True
    # In a row with a prompt or with messages, a `source` only says where the row comes from.
    if first_key(row, PROMPT_KEYS) or isinstance(row["rejected"], list | dict):
        return False
    return find_columns(list(row), [ColumnValues([value]) for value in row.values()], files, where).src is not None


def _cell(sentence: Sentence, aliases: set[str]) -> str | None:
    """Return the text in the row's column of that kind, or None if it has no such column."""
    fields = sentence.fields
    names = [name for name in fields if normalize_column(name) in aliases]
    if len(names) > 1:
        raise UserError(f"{fields.where}: both {names[0]!r} and {names[1]!r} fit; rename one")
    return (cell_text(fields[names[0]], names[0], fields.where) or "").strip() if names else None


def _as_compared(text: str) -> list[str]:
    """Saving a file again may change its line breaks and its Unicode form, which is no edit. A no-break space is."""
    return unicodedata.normalize("NFC", text).splitlines()


def edited_sentences(corpus: Corpus) -> list[tuple[Sentence, str]]:
    """Return each edited sentence, with its post-edit as its reference, and its machine translation.

    The other rows stay in the documents, as context.
    """
    if corpus.files.both_directions:
        raise UserError(f"{corpus.name} holds post-edits, which have no reverse; leave out --both-directions")
    outputs, edits = ([_cell(sentence, names) for sentence in corpus] for names in (MT_COLUMNS, POST_EDIT_COLUMNS))
    # The reader has made the post-edit the reference, unless the table has a reference besides.
    if all(edit is None for edit in edits):
        edits = [sentence.ref for sentence in corpus]
    if all(text is None for text in outputs) or all(text is None for text in edits):
        raise UserError(
            f"{corpus.name}: a table of post-edits needs the columns mt and post-edit (or pe), or rejected and chosen"
        )
    if key := next((key for key in corpus[0].fields if normalize_column(key) == "prompt"), None):
        raise UserError(f"{corpus.name} has a column {key!r}; pairs that bring their prompts must be JSON or Parquet")
    # An empty post-edit means that the machine translation was left as it is.
    finals = [(edit or "").strip() or output for edit, output in zip(edits, outputs, strict=True)]
    edited, others = [], Counter[str]()
    for sentence, output in zip(with_references(corpus, finals), outputs, strict=True):
        if sentence.is_context_only:
            continue
        if not (sentence.src.strip() and output):
            others["without a source or a machine translation"] += 1
        elif _as_compared(output) == _as_compared(sentence.ref or ""):
            others["unedited"] += 1
        else:
            edited.append((sentence, output))
    counts = ", ".join(f"{count} {what}" for what, count in others.items()) or "none"
    if not edited:
        raise UserError(f"{corpus.name}: no row was edited ({counts})")
    log.info("%s: %d rows were edited; rows that serve only as context: %s", corpus.name, len(edited), counts)
    return edited
