"""Preference files: ours, and those of TRL, LLaMA-Factory, ms-swift, ALMA-R and the CPL authors."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from cplcore.corpus.corpus import place_in_documents
from cplcore.corpus.formats.json_rows import read_json_rows
from cplcore.corpus.formats.rows import DirectionFilter, may_be
from cplcore.corpus.formats.segment import Fields, Segment
from cplcore.corpus.languages import language_pair
from cplcore.method import Condition
from cplcore.preference.joined_pairs import rename_joined
from cplcore.preference.records import Pair
from cplcore.prompts.conversations import (
    PROMPT_KEYS,
    answer_key,
    first_key,
    read_exchange,
    report_losses,
    require_in_prompt,
    unread_keys,
)
from cplcore.prompts.tokens import Prompt
from cplcore.prompts.wording import Prompter
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import InMemory, Record, validated
from cplcore.settings import CorpusFiles, Direction

_ALMA_SCORER = "kiwi_xcomet"  # the mean of the two, as in ALMA-R's paper
_CHOSEN = ("chosen", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "rejected_messages", "rejected_response")
_PAIR_KEYS = (*_CHOSEN, *_REJECTED, "chosen_prompt", "rejected_prompt", "x_win", "y_win")


class _Rated(Record):
    score_chosen: float | None = None
    score_rejected: float | None = None
    beta: PositiveFloat | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None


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


def _name_best_losers(authors_pairs: list[Pair]) -> None:
    """The authors' rows do not say which cross pair is which. A sentence's best loser makes its cross-best."""
    crossing = defaultdict(list)
    for pair in authors_pairs:
        if pair.kind == "cross-worst":
            crossing[pair.doc, pair.index].append(pair)
    for pairs in crossing.values():
        max(pairs, key=lambda pair: pair.rejected_score or 0).kind = "cross-best"


class _Reader:
    def __init__(self, path: Path | InMemory, prompter: Prompter | None, asked: CorpusFiles) -> None:
        self.path, self.prompter, self.asked = path, prompter, asked
        self.directions = DirectionFilter(path, asked.direction, asked.both_directions)
        self.dropped: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()
        self.named_pairs: list[Pair] = []  # whose rows name their sentence
        self.authors_pairs: list[Pair] = []
        self._sentence_of: dict[Prompt, int] = {}

    def pairs(self, row: dict[str, Any], where: str) -> list[Pair]:
        triplet = row.get("translation", row)
        if isinstance(triplet, dict) and "language_pair" in triplet and not first_key(row, _PAIR_KEYS):
            return [pair for way in self._ways(triplet, where) if (pair := self._from_triplet(triplet, *way, where))]
        if not (pair := self._pair(row, where)):
            return []
        if (stated := self.directions.keep(pair.src_lang or "", pair.tgt_lang or "")) is None:
            return []
        if any(pair.direction):
            pair.src_lang, pair.tgt_lang = stated.or_else(self.asked.direction)
        return [pair]

    def _pair(self, row: dict[str, Any], where: str) -> Pair | None:
        if "chosen_prompt" in row or "rejected_prompt" in row:
            return self._named(validated(Pair, row, where), row, Pair, where)
        if "x_win" in row or "y_win" in row:
            self.authors_pairs.append(_from_authors(validated(_AuthorsRow, row, where)))
            return self._named(self.authors_pairs[-1], row, _AuthorsRow, where)
        rejected_key = first_key(row, _REJECTED)
        if chosen_key := first_key(row, _CHOSEN) or (rejected_key and answer_key(row)):
            if not rejected_key:
                raise UserError(f"{where}: the key 'rejected' is missing")
            prompt, (chosen, rejected) = read_exchange(row, [chosen_key, rejected_key], where)
            self.unread.update(unread_keys(row, [chosen_key, rejected_key, *_Rated.model_fields]))
            return self._single_prompt(prompt, chosen, rejected, validated(_Rated, row, where))
        hint = "; select pairs from it with `cpl sample --candidates`" if "candidates" in row else ""
        raise UserError(f"{where}: not a preference pair: the key 'chosen' is missing{hint}")

    def _named(self, pair: Pair, row: dict[str, Any], layout: type[Record], where: str) -> Pair:
        require_in_prompt(row, PROMPT_KEYS, [pair.chosen_prompt, pair.rejected_prompt], where)
        self.unread.update(unread_keys(row, layout.model_fields))
        self.named_pairs.append(pair)
        return pair

    def _single_prompt(self, prompt: Prompt, chosen: str, rejected: str, rated: _Rated) -> Pair | None:
        is_empty = not chosen.strip() or (isinstance(prompt, str) and not prompt.strip())
        if is_empty or chosen == rejected:
            self.dropped["with an empty prompt or chosen text" if is_empty else "that prefer neither text"] += 1
            return None
        return Pair(
            doc="prompt",
            index=self._sentence_of.setdefault(prompt, len(self._sentence_of)),
            kind="sent",
            src_lang=rated.src_lang,
            tgt_lang=rated.tgt_lang,
            chosen_prompt=prompt,
            chosen=chosen,
            chosen_score=rated.score_chosen,
            rejected_prompt=prompt,
            rejected=rejected,
            rejected_score=rated.score_rejected,
            beta=rated.beta,
        )

    def _ways(self, row: dict[str, Any], where: str) -> list[tuple[Direction, Direction]]:
        """Both directions, unless the row or the languages say otherwise. Each in the row's codes, and as asked for."""
        if not isinstance(both := row["language_pair"], str) or not (codes := language_pair(both)):
            raise UserError(f"{where}: 'language_pair' must be two languages, as in de-en")
        assert self.prompter
        wanted = self.asked.direction.or_else(self.prompter.settings.direction)
        ways = [
            (own, option.or_else(own))
            for own in (Direction(*codes), Direction(*codes).reverse)
            for option in dict.fromkeys((wanted, wanted.reverse) if self.asked.both_directions else (wanted,))
            if all(map(may_be, own, option)) and row.get("required_directions") in (None, "", "-".join(map(str, own)))
        ]
        self.dropped.update(["for another direction"] * (not ways))
        return ways

    def _from_triplet(self, row: dict[str, Any], codes: Direction, direction: Direction, where: str) -> Pair | None:
        """The best and the worst of the reference, GPT-4's output and ALMA's, unless people compared the last two."""

        def field(key: str, kind: Any) -> Any:
            if not isinstance(value := row.get(key), kind) or value != value:
                raise UserError(f"{where}: the key {key!r} is missing, or of the wrong type")
            return value

        assert self.prompter
        src, tgt = map(str, codes)
        gpt4, alma = f"gpt4_{tgt}", f"alma_{tgt}"
        if row.get("Delta") and (delta := field("Delta", int | float)):
            chosen, rejected = (gpt4, alma) if delta > 0 else (alma, gpt4)
            rated = _Rated()
        else:
            systems = {tgt: f"ref_{tgt}", gpt4: gpt4, alma: alma}
            scores = {key: field(f"{system}_{_ALMA_SCORER}", int | float) for key, system in systems.items()}
            chosen, rejected = max(scores, key=scores.__getitem__), min(scores, key=scores.__getitem__)
            rated = validated(_Rated, {"score_chosen": scores[chosen], "score_rejected": scores[rejected]}, where)
        (sentence,) = place_in_documents(
            [Segment(None, field(src, str), None, direction=direction, fields=Fields(where, row.items()))]
        )
        prompt = self.prompter.prompt(sentence, "sent") if sentence.src.strip() else ""
        return self._single_prompt(
            prompt, field(chosen, str), field(rejected, str), rated.model_copy(update=direction.languages)
        )


def read_pairs(path: Path | InMemory, prompter: Prompter | None = None, asked: CorpusFiles | None = None) -> list[Pair]:
    """Each row's format is told by its keys. Only ALMA-R's rows, which have no prompts, need a prompter.

    The languages that are `asked` for select among the rows that name theirs.
    """
    reader = _Reader(path, prompter, asked or CorpusFiles())
    pairs = [pair for where, row in read_json_rows(path) for pair in reader.pairs(row, where)]
    reader.directions.require_some()
    reader.directions.report()
    rename_joined(reader.named_pairs)
    _name_best_losers(reader.authors_pairs)
    report_losses(path, len(pairs), "a pair", reader.dropped, reader.unread)
    return pairs
