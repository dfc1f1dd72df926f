"""Rows that come with a prompt, in the layouts of Alpaca, ShareGPT, TRL and ms-swift.

No part of a prompt is dropped in silence: a row is refused if one of its prompt's keys cannot be placed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, RootModel, field_validator

from cplcore.corpus.formats import read_json_rows
from cplcore.prompts.tokens import Prompt, Turn, as_turns
from cplcore.runtime.errors import UserError, log
from cplcore.runtime.text import InMemory, Record, validated

JsonRow = dict[str, Any]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_ANSWER_KEYS = ("output", "response", "completion")
_USER_KEYS = ("instruction", "prompt", "question", "query", "input")  # in the order in which they are joined
_SYSTEM_KEYS = ("system", "system_prompt")
_UNSUPPORTED_KEYS = ("tools", "functions", "documents", "image", "images", "videos", "audios")
PROMPT_KEYS = (*_CONVERSATION_KEYS, "history", *_USER_KEYS, *_SYSTEM_KEYS, *_UNSUPPORTED_KEYS)
_SOURCE_KEYS = ("src", "source_text", "context")  # a prompt is made of these, but no layout says how
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MIN_REPEAT_LENGTH = 12  # characters: a shorter input, such as "German", may be in an instruction by chance


class _Message(Record):
    role: Literal["system", "user", "assistant"] = Field(validation_alias=AliasChoices("role", "from"))
    content: str = Field(validation_alias=AliasChoices("content", "value"))

    @field_validator("role", mode="before")
    @classmethod
    def _from_sharegpt(cls, role: Any) -> Any:
        return _SHAREGPT_ROLES.get(str(role), role)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [isinstance(p, dict) and p.get("type") == "text" and p.get("text", p.get("value")) for p in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only parts of type 'text' are supported")
        return "".join(map(str, texts))


_Messages = RootModel[list[_Message]]


def _is_given(value: Any) -> bool:
    return value not in (None, "", [], "[]") and value == value  # NaN is pandas's empty cell


def first_key(row: JsonRow, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if row.get(key) is not None), None)


def _read_text(row: JsonRow, key: str, where: str) -> str:
    if isinstance(value := row[key], bool | list | dict) or value != value:
        raise UserError(f"{where}: {key!r} must be text")
    return str(value)


def _read_turns(row: JsonRow, key: str, where: str) -> list[Turn]:
    """Read a list of messages, a list of [question, answer] pairs, one message, or an answer's text."""
    if not isinstance(value := row[key], list | dict):
        return [Turn("assistant", _read_text(row, key, where))]
    messages = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            messages.append(item)
    return [Turn(message.role, message.content) for message in validated(_Messages, messages, f"{where}: {key!r}").root]


def require_in_prompt(row: JsonRow, keys: Iterable[str], prompts: Iterable[Prompt], where: str) -> None:
    """Refuse a part of the prompt that has no place in it, unless it only repeats what is there."""
    texts = [text for prompt in prompts for _, text in as_turns(prompt)]
    for key in keys:
        if _is_given(value := row.get(key)) and not any(str(value).strip() in text for text in texts):
            raise UserError(
                f"{where}: {key!r} has no place in this row's prompt; write it into the prompt, or remove it"
            )


def _join_user_texts(texts: dict[str, str]) -> str:
    prompt = texts.get("prompt", "")  # may have been put together from the others

    def is_repeated(text: str) -> bool:
        return prompt.rstrip().endswith(text) or (len(text) >= _MIN_REPEAT_LENGTH and text in prompt)

    kept = (text for key, text in texts.items() if key == "prompt" or not is_repeated(text.strip()))
    return "\n".join(dict.fromkeys(kept))


def _assemble_prompt(row: JsonRow, turns: list[Turn], answer: Turn, where: str) -> Prompt:
    """Join the row's keys and the `turns` that came with the answer into one prompt, leaving out what is repeated."""
    given = {key: row[key] for key in PROMPT_KEYS if _is_given(row.get(key))}
    list_keys = [key for key in ("prompt", "input", *_CONVERSATION_KEYS) if isinstance(given.get(key), list)]
    for key in list_keys:
        earlier = _read_turns(row, key, where)
        if earlier[-1] == answer and not turns:
            turns = earlier[:-1]
        elif earlier != [*turns, answer][: len(earlier)]:
            turns = earlier + turns
    texts = {key: _read_text(row, key, where) for key in _USER_KEYS if key in given and key not in list_keys}
    if (not turns or turns[-1].role != "user") and first_key(row, set(_USER_KEYS) - set(list_keys)):
        turns = [*turns, Turn("user", _join_user_texts(texts))]
    if not turns:
        raise UserError(f"{where}: the key 'prompt' is missing: each conversation must end with a user's message")

    system, turns = (turns[:1], turns[1:]) if turns[0].role == "system" else ([], turns)
    if not system and (system_key := first_key(given, _SYSTEM_KEYS)):
        system = [Turn("system", _read_text(row, system_key, where))]
    if isinstance(given.get("history"), list):
        list_keys.append("history")
        history = _read_turns(row, "history", where)
        turns = turns if turns[: len(history)] == history else history + turns
    if not turns or (turns[-1].role, answer.role) != ("user", "assistant"):
        raise UserError(f"{where}: each conversation must end with a user's message and the assistant's answer")
    prompt = (*system, *turns)
    require_in_prompt(row, [key for key in (*given, *_SOURCE_KEYS) if key not in list_keys], [prompt], where)
    return prompt[0].content if len(prompt) == 1 else prompt


def read_exchange(row: JsonRow, answer_keys: Sequence[str], where: str) -> tuple[Prompt, list[str]]:
    """Return the row's prompt, and the answers under these keys. A key may hold earlier turns before its answer."""
    sides = [_read_turns(row, key, where) for key in answer_keys]
    for key, side in zip(answer_keys, sides, strict=True):
        if not side or side[-1].role != "assistant":
            raise UserError(f"{where}: {key!r} must end with the assistant's answer")
        # ms-swift's rejected_response stands for the last of the messages.
        if side[:-1] != sides[0][:-1] and not (len(side) == 1 and answer_keys[0] in _CONVERSATION_KEYS):
            raise UserError(f"{where}: the chosen and the rejected conversation may differ only in their last message")
    others = {key: value for key, value in row.items() if key not in answer_keys}
    return _assemble_prompt(others, sides[0][:-1], sides[0][-1], where), [side[-1].content for side in sides]


def answer_key(row: JsonRow) -> str | None:
    """Return the key of the answer, if the row has a prompt. An `input` alone may be a source, and does not count."""
    list_keys = [key for key in _CONVERSATION_KEYS if isinstance(row.get(key), list)]
    has_prompt = list_keys or first_key(row, set(_USER_KEYS) - {"input"})
    return first_key(row, (*_ANSWER_KEYS, *list_keys)) if has_prompt else None


def unread_keys(row: JsonRow, read: Iterable[str]) -> list[str]:
    known = {*read, *PROMPT_KEYS}
    return [key for key, value in row.items() if key not in known and _is_given(value)]


def report_dropped_rows(
    path: Path | InMemory, kept: int, noun: str, dropped: Counter[str], unread: Counter[str]
) -> None:
    """Warn of dropped rows, by reason, and of unread keys. Refuse a file whose every row was dropped."""
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
    if dropped and not kept:
        raise UserError(f"{path}: no row gives {noun}: {reasons}")
    if dropped:
        log.warning("%s: dropped %d of %d rows: %s", path, dropped.total(), dropped.total() + kept, reasons)
    if unread:
        keys = ", ".join(f"{key!r} ({count})" for key, count in unread.most_common(20))
        log.warning("%s: %d keys are not used (in so many rows): %s", path, len(unread), keys)


def holds_conversations(path: Path | InMemory) -> bool:
    """Tell by its first row whether an SFT file has prompts. Any other goes to the corpus reader, faults and all."""
    if not (isinstance(path, InMemory) or path.is_file()):
        return False
    with suppress(UserError):
        for _, row in read_json_rows(path):
            return bool(answer_key(row)) and not {"src", "ref"} <= row.keys()
    return False


def read_conversations(path: Path | InMemory) -> Iterator[tuple[str, Prompt, str]]:
    """Yield each row's location, its prompt and its last answer."""
    kept, dropped, unread = 0, Counter[str](), Counter[str]()
    for where, row in read_json_rows(path):
        if not (key := answer_key(row)):
            raise UserError(f"{where}: not a conversation: it needs 'messages', or a prompt and its 'output'")
        prompt, (answer,) = read_exchange(row, [key], where)
        unread.update(unread_keys(row, [key]))
        if not (as_turns(prompt)[-1].content.strip() and answer.strip()):
            dropped["with an empty prompt or answer"] += 1
        else:
            kept += 1
            yield where, prompt, answer
    report_dropped_rows(path, kept, "an example", dropped, unread)
