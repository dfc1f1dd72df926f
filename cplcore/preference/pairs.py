"""Reading preference files: ours, and those of TRL, LLaMA-Factory, ms-swift, ALMA-R and the CPL authors."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from cplcore.corpus.corpus import Fields, Segment, place_in_documents
from cplcore.corpus.directions import DirectionFilter, may_be_language
from cplcore.corpus.formats import read_json_rows
from cplcore.corpus.languages import language_pair
from cplcore.method import CONDITIONS, Condition
from cplcore.preference.records import Pair
from cplcore.prompts.conversations import (
    PROMPT_KEYS,
    answer_key,
    first_key,
    read_exchange,
    report_dropped_rows,
    require_in_prompt,
    unread_keys,
)
from cplcore.prompts.prompter import Prompter
from cplcore.prompts.tokens import Prompt
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import InMemory, Record, validated
from cplcore.settings import CorpusFiles, Direction

_ALMA_SCORER = "kiwi_xcomet"  # the mean of the two, as in ALMA-R's paper
_CHOSEN = ("chosen", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "rejected_messages", "rejected_response")
_PAIR_KEYS = (*_CHOSEN, *_REJECTED, "chosen_prompt", "rejected_prompt", "x_win", "y_win")


def read_pairs(path: Path | InMemory, prompter: Prompter, files: CorpusFiles) -> list[Pair]:
    """Return a file's pairs. A row's keys show its format. Only ALMA-R's rows, which have no prompts, use the prompter.

    The languages in `files` select among the rows that name theirs.
    """
    reader = _Reader(path, prompter, files)
    pairs = [pair for where, row in read_json_rows(path) for pair in reader.read_row(row, where)]
    reader.directions.require_some()
    reader.directions.report()
    _rename_joined_sentences(reader.named_pairs)
    _mark_cross_best(reader.authors_pairs)
    report_dropped_rows(path, len(pairs), "a pair", reader.dropped, reader.unread_keys)
    return pairs


class _Annotations(Record):
    """The optional keys of a row that has one prompt for both answers."""

    score_chosen: float | None = None
    score_rejected: float | None = None
    beta: PositiveFloat | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None


class _Reader:
    """Turns a file's rows into pairs, and counts the rows and keys that it leaves out."""

    def __init__(self, path: Path | InMemory, prompter: Prompter, files: CorpusFiles) -> None:
        self.prompter, self.files = prompter, files
        self.directions = DirectionFilter(path, files.direction, files.both_directions)
        self.dropped: Counter[str] = Counter()
        self.unread_keys: Counter[str] = Counter()
        self.named_pairs: list[Pair] = []  # whose rows name their sentence
        self.authors_pairs: list[Pair] = []
        self._prompt_indices: dict[Prompt, int] = {}

    def read_row(self, row: dict[str, Any], where: str) -> list[Pair]:
        triplet = row.get("translation", row)
        if isinstance(triplet, dict) and "language_pair" in triplet and not first_key(row, _PAIR_KEYS):
            directions = self._triplet_directions(triplet, where)
            pairs = [self._from_triplet(triplet, codes, direction, where) for codes, direction in directions]
            return [pair for pair in pairs if pair]
        if not (pair := self._pair(row, where)):
            return []
        if (stated := self.directions.keep(pair.src_lang or "", pair.tgt_lang or "")) is None:
            return []
        if any(pair.direction):
            pair.src_lang, pair.tgt_lang = stated.or_else(self.files.direction)
        return [pair]

    def _pair(self, row: dict[str, Any], where: str) -> Pair | None:
        if "chosen_prompt" in row or "rejected_prompt" in row:
            return self._add_named(validated(Pair, row, where), row, Pair, where)
        if "x_win" in row or "y_win" in row:
            self.authors_pairs.append(_from_authors(validated(_AuthorsRow, row, where)))
            return self._add_named(self.authors_pairs[-1], row, _AuthorsRow, where)
        rejected_key = first_key(row, _REJECTED)
        if chosen_key := first_key(row, _CHOSEN) or (rejected_key and answer_key(row)):
            if not rejected_key:
                raise UserError(f"{where}: the key 'rejected' is missing")
            prompt, (chosen, rejected) = read_exchange(row, [chosen_key, rejected_key], where)
            self.unread_keys.update(unread_keys(row, [chosen_key, rejected_key, *_Annotations.model_fields]))
            return self._from_one_prompt(prompt, chosen, rejected, validated(_Annotations, row, where))
        hint = "; select pairs from it with `cpl sample --candidates`" if "candidates" in row else ""
        raise UserError(f"{where}: not a preference pair: the key 'chosen' is missing{hint}")

    def _add_named(self, pair: Pair, row: dict[str, Any], layout: type[Record], where: str) -> Pair:
        require_in_prompt(row, PROMPT_KEYS, [pair.chosen_prompt, pair.rejected_prompt], where)
        self.unread_keys.update(unread_keys(row, layout.model_fields))
        self.named_pairs.append(pair)
        return pair

    def _from_one_prompt(self, prompt: Prompt, chosen: str, rejected: str, annotations: _Annotations) -> Pair | None:
        is_empty = not chosen.strip() or (isinstance(prompt, str) and not prompt.strip())
        if is_empty or chosen == rejected:
            self.dropped["with an empty prompt or chosen text" if is_empty else "that prefer neither text"] += 1
            return None
        return Pair(
            doc="prompt",
            index=self._prompt_indices.setdefault(prompt, len(self._prompt_indices)),
            kind="sent",
            src_lang=annotations.src_lang,
            tgt_lang=annotations.tgt_lang,
            chosen_prompt=prompt,
            chosen=chosen,
            chosen_score=annotations.score_chosen,
            rejected_prompt=prompt,
            rejected=rejected,
            rejected_score=annotations.score_rejected,
            beta=annotations.beta,
        )

    def _triplet_directions(self, row: dict[str, Any], where: str) -> list[tuple[Direction, Direction]]:
        """Return the directions that an ALMA-R row and the options allow, as the row and as the user spell them."""
        if not isinstance(both := row["language_pair"], str) or not (codes := language_pair(both)):
            raise UserError(f"{where}: 'language_pair' must be two languages, as in de-en")
        wanted = self.files.direction.or_else(self.prompter.settings.direction)
        allowed = dict.fromkeys([wanted, wanted.reverse] if self.files.both_directions else [wanted])
        directions = []
        for in_row in (Direction(*codes), Direction(*codes).reverse):
            if row.get("required_directions") in (None, "", "-".join(map(str, in_row))):
                matching = [option for option in allowed if all(map(may_be_language, in_row, option))]
                directions += [(in_row, option.or_else(in_row)) for option in matching]
        if not directions:
            self.dropped["for another direction"] += 1
        return directions

    def _from_triplet(self, row: dict[str, Any], codes: Direction, direction: Direction, where: str) -> Pair | None:
        """Pair the best and worst of the reference, GPT-4's output and ALMA's, unless people compared the last two."""

        def field(key: str, value_type: Any) -> Any:
            if not isinstance(value := row.get(key), value_type) or value != value:  # NaN
                raise UserError(f"{where}: the key {key!r} is missing, or of the wrong type")
            return value

        src, tgt = map(str, codes)
        gpt4, alma = f"gpt4_{tgt}", f"alma_{tgt}"
        if row.get("Delta") and (delta := field("Delta", int | float)):
            chosen, rejected = (gpt4, alma) if delta > 0 else (alma, gpt4)
            annotations = _Annotations()
        else:
            systems = {tgt: f"ref_{tgt}", gpt4: gpt4, alma: alma}
            scores = {key: field(f"{system}_{_ALMA_SCORER}", int | float) for key, system in systems.items()}
            chosen, rejected = max(scores, key=scores.__getitem__), min(scores, key=scores.__getitem__)
            both_scores = {"score_chosen": scores[chosen], "score_rejected": scores[rejected]}
            annotations = validated(_Annotations, both_scores, where)
        segment = Segment(None, field(src, str), None, direction=direction, fields=Fields(where, row.items()))
        (sentence,) = place_in_documents([segment])
        prompt = self.prompter.prompt(sentence, "sent") if sentence.src.strip() else ""
        annotations = annotations.model_copy(update=direction.languages)
        return self._from_one_prompt(prompt, field(chosen, str), field(rejected, str), annotations)


# ---- The CPL authors' files ----


class _AuthorsMeta(Record):
    doc_id: str
    src_sent_id: int
    task_prefix: Condition


class _AuthorsRow(Record):
    x_win: str
    x_lose: str
    y_win: str
    y_lose: str
    mission: Literal["intra", "cross"]
    win_value: float | None = None
    lose_value: float | None = None
    meta: _AuthorsMeta


def _from_authors(row: _AuthorsRow) -> Pair:
    return Pair(
        doc=row.meta.doc_id,
        index=row.meta.src_sent_id,
        kind=row.meta.task_prefix if row.mission == "intra" else "cross-worst",
        chosen_prompt=row.x_win,
        chosen=row.y_win,
        chosen_score=row.win_value,
        rejected_prompt=row.x_lose,
        rejected=row.y_lose,
        rejected_score=row.lose_value,
    )


def _mark_cross_best(authors_pairs: list[Pair]) -> None:
    """The authors' rows do not say which cross pair is which. The one with the best loser is the cross-best."""
    cross_pairs = defaultdict(list)
    for pair in authors_pairs:
        if pair.kind == "cross-worst":
            cross_pairs[pair.doc, pair.index].append(pair)
    for pairs in cross_pairs.values():
        max(pairs, key=lambda pair: pair.rejected_score or 0).kind = "cross-best"


# ---- Files joined by `cat`, in which one `doc` and `index` name several sentences ----


def _add_prompts(by_kind: dict[str, set[Prompt]], pair: Pair) -> bool:
    """Add the pair's prompts to those of one sentence, and return whether they fit the earlier ones."""
    prompts = {pair.chosen_prompt, pair.rejected_prompt}
    agrees = by_kind.setdefault(pair.kind, prompts) == prompts
    return agrees and len(prompts.union(*by_kind.values())) <= len(CONDITIONS)


def _runs(pairs: list[Pair]) -> list[list[Pair]]:
    """Split the pairs into runs of neighbours that can belong to one sentence."""
    runs: list[list[Pair]] = []
    name, by_kind = None, dict[str, set[Prompt]]()
    for pair in pairs:
        if (pair.doc, pair.index) != name or not _add_prompts(by_kind, pair):
            name, by_kind = (pair.doc, pair.index), {}
            _add_prompts(by_kind, pair)
            runs.append([])
        runs[-1].append(pair)
    return runs


def _is_joined(runs: list[list[Pair]]) -> bool:
    """Return whether a name comes back with other prompts or with a kind that it had. Shuffling causes neither."""
    sentences = defaultdict[tuple[str, int], dict[str, set[Prompt]]](dict)
    for run in runs:
        by_kind = sentences[run[0].doc, run[0].index]
        # The authors' files may have several cross-worst pairs for a sentence.
        repeats = any(pair.kind in by_kind and pair.kind != "cross-worst" for pair in run)
        if repeats or not all(_add_prompts(by_kind, pair) for pair in run):
            return True
    return False


def _rename_joined_sentences(pairs: list[Pair]) -> None:
    """In a joined file a sentence is a run of neighbours, and each run gets a different name."""
    if not _is_joined(runs := _runs(pairs)):
        return
    uses = Counter[tuple[str, int]]()
    for run in runs:
        name = run[0].doc, run[0].index
        uses[name] += 1
        if uses[name] > 1:
            for pair in run:
                pair.doc += f" ({uses[name]})"
