"""What a model's chat template writes around the turns of a conversation.

The template is rendered with placeholders. It never sees users' text, so that text cannot steer it.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.prompts import template_process
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_text

# A turn's number between two non-characters, padded with white space that shows whether the template trims it.
_PLACEHOLDER = "\u2003\ufdd0{}\ufdd0\u2003"
_FIND_PLACEHOLDER = re.compile(r"(\u2003?)\ufdd0([0-9]+)\ufdd0(\u2003?)")
_DEFAULTS = {"enable_thinking": "false", "date_string": template_process.TEMPLATE_DATE.strftime("'%d %b %Y'")}
_OPEN_THOUGHT = re.compile(r"([<\[])((?:\w+:)?(?:think|thinking|thought|reasoning)[>\]])(\s*)\Z", re.IGNORECASE)
_LANGUAGE_KEY = re.compile(r"""(\.|\[["'])source_lang_code\b""")
# Goes before a template that `takes_languages`: turns of plain text get Gemma's framing, and no wording.
_GEMMA_TURNS = (
    "{%- if messages[0].content is string %}{{ bos_token }}"
    "{% for turn in messages %}"
    "{{ '' if loop.index0 == 1 and messages[0].role == 'system' else "
    "'<start_of_turn>model\\n' if turn.role == 'assistant' else '<start_of_turn>user\\n' }}"
    "{{ turn.content + '\\n\\n' if turn.role == 'system' else turn.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}{% else %}"
)


class Slot(NamedTuple):
    """Where a turn's text goes."""

    before: str  # what the template writes since the last slot
    turn: int
    # What the template strips from each end of the text. None is all white space.
    left: str | None = ""
    right: str | None = ""

    def fill(self, texts: Sequence[str]) -> str:
        return self.before + texts[self.turn].lstrip(self.left).rstrip(self.right)


class Frame(NamedTuple):
    slots: list[Slot]
    end: str  # holds the generation prompt, unless the last turn is an answer


class AnswerFrame(NamedTuple):
    """How the whole conversation goes on after the generation prompt."""

    addition: str  # belongs to the prompt, such as an empty thought
    slot: Slot  # white space before the answer belongs to the answer
    end: str


def takes_languages(template: str) -> bool:
    """TranslateGemma's wants a text and two language codes in place of a user's turn, and writes the request itself."""
    return bool(_LANGUAGE_KEY.search(template)) and "<start_of_turn>" in template


def find_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    file = folder / "chat_template.jinja"
    template = read_text(file) if file.is_file() else tokenizer_config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template", template)
    if not isinstance(template, str | None):
        raise UserError(f"{folder}: chat_template must be text, or a list with a template named 'default'")
    if template and takes_languages(template) and _GEMMA_TURNS not in template:
        return _GEMMA_TURNS + template.removesuffix("\n") + "{% endif %}"
    return template or None


def plain_template(begin_of_text: str, end_of_text: str) -> str:
    """The framing for a base model: a line break after each turn, and the end-of-text token after an answer."""
    begin, end = (json.dumps(token, ensure_ascii=False) for token in (begin_of_text, end_of_text))
    turn = "{{ message.content + (" + end + " if message.role == 'assistant' else '') + '\\n' }}"
    return "{{ " + begin + " }}{% for message in messages %}" + turn + "{% endfor %}"


def with_our_defaults(template: str) -> str:
    """A template that gives other programs the prompts that it gave us: thinking off, and the fixed date."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}}\n"
        for name, value in _DEFAULTS.items()
        if name in template
    ]
    return "".join(line for line in lines if line not in template) + template


def with_addition(template: str, addition: str) -> str:
    """A template whose generation prompt goes on with `addition`."""
    written = "{{ " + json.dumps(addition, ensure_ascii=False) + " if add_generation_prompt else '' }}"
    return template.removesuffix("\n") + written if addition else template  # Jinja drops a last line break


@cache
def _run(request: str) -> dict[str, Any]:
    command = [sys.executable, "-P", template_process.__file__]
    process = subprocess.run(command, input=request, capture_output=True, text=True)
    if process.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        return {"error": f"it does not end within the limit of {template_process.MAX_CPU_SECONDS} seconds"}
    if process.returncode:
        return {"error": f"its process ended with status {process.returncode}: {process.stderr.strip()[-200:]!r}"}
    return json.loads(process.stdout)


def _frame_of(text: str) -> Frame:
    slots, start = [], 0
    for found in _FIND_PLACEHOLDER.finditer(text):
        left, right = ("" if padding else None for padding in (found[1], found[3]))
        slots.append(Slot(text[start : found.start()], int(found[2]), left, right))
        start = found.end()
    return Frame(slots, text[start:])


class ChatTemplate(NamedTuple):
    text: str
    special_tokens: dict[str, str]
    folder: Path

    def frames(self, roles: Sequence[str], paddings: Sequence[str] = ("",)) -> list[Frame]:
        """A frame for each of the paddings, which go around the last turn."""
        *earlier, last = ({"role": role, "content": _PLACEHOLDER.format(number)} for number, role in enumerate(roles))
        conversations = [[*earlier, last | {"content": padding + last["content"] + padding}] for padding in paddings]
        reply = _run(json.dumps([self.text, self.special_tokens, conversations]))
        turns = f"the turns {', '.join(roles)}"
        if "error" in reply:
            raise UserError(f"{self.folder}: the chat template failed on {turns}: {reply['error']}")
        frames = [_frame_of(text) for text in reply["texts"]]
        # A template for prompts alone may leave the answer out.
        prompt_turns = list(range(len(roles) - (roles[-1] == "assistant")))
        if sorted(slot.turn for slot in frames[0].slots) not in (prompt_turns, list(range(len(roles)))):
            raise UserError(f"{self.folder}: the chat template does not write each of {turns} exactly once")
        return frames

    def request(self, source_code: str, target_code: str) -> str | None:
        """What a template that `takes_languages` writes in the user's turn before the text. None if it refuses them."""
        codes = {"source_lang_code": source_code, "target_lang_code": target_code}
        turn = {"role": "user", "content": [{"type": "text", "text": _PLACEHOLDER.format(0), **codes}]}
        reply = _run(json.dumps([self.text, self.special_tokens, [[turn]]]))
        if "error" in reply:
            return None
        (slots, end), ((plain,), plain_end) = _frame_of(reply["texts"][0]), self.frames(("user",))[0]
        if len(slots) != 1 or end != plain_end or not slots[0].before.startswith(plain.before):
            raise UserError(f"{self.folder}: the chat template takes language codes, but not as TranslateGemma's does")
        return slots[0].before.removeprefix(plain.before)

    def answer_frame(self) -> AnswerFrame:
        asked = self.frames(("user",))[0].end
        answered, padded = self.frames(("user", "assistant"), ("", "\n"))
        gap, slot, end = "", Slot("", 0), ""
        if len(answered.slots) == 2:
            (_, (before, _, left, right)), end = answered
            gap = before.removeprefix(asked) if before.startswith(asked) else ""
            # Qwen3 strips line breaks alone.
            left = "\n" if left == "" and padded.slots == answered.slots else left
            right = "\n" if right == "" and padded.end == end else right
            slot = Slot("", 0, left, right)

        if thought := _OPEN_THOUGHT.search(asked + gap):
            bracket, name, space = thought.groups()
            return AnswerFrame(gap + f"\n\n{bracket}/{name}\n\n".removeprefix(space), slot, end)
        addition = gap.rstrip(" ") if gap.strip() else ""
        return AnswerFrame(addition, slot._replace(before=gap.removeprefix(addition)), end)
