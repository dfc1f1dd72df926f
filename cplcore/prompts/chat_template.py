"""What a model's chat template writes around the turns of a conversation.

The template is rendered once for each sequence of roles, with markers in place of the turns, and the result is cut into
a `Frame`. It never sees users' text, so that text cannot steer it.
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
from cplcore.prompts.vocabulary import read_tokenizer_config
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_text

# A turn's number between two non-characters, padded with white space that shows whether the template trims it.
_MARKER = "\u2003\ufdd0{}\ufdd0\u2003"
_MARKER_PATTERN = re.compile(r"(\u2003?)\ufdd0([0-9]+)\ufdd0(\u2003?)")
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


class Placeholder(NamedTuple):
    """The place of one turn's text in a frame."""

    before: str  # what the template writes since the last placeholder
    turn: int
    # What the template strips from each end of the text. None is all white space.
    strip_left: str | None = ""
    strip_right: str | None = ""

    def fill(self, texts: Sequence[str]) -> str:
        return self.before + texts[self.turn].lstrip(self.strip_left).rstrip(self.strip_right)


class Frame(NamedTuple):
    placeholders: list[Placeholder]
    end: str  # holds the generation prompt, unless the last turn is an answer


def takes_languages(template: str) -> bool:
    """Tell whether a template, like TranslateGemma's, words the request itself from a text and two language codes."""
    return bool(_LANGUAGE_KEY.search(template)) and "<start_of_turn>" in template


def read_chat_template(folder: Path) -> str | None:
    config, file = read_tokenizer_config(folder), folder / "chat_template.jinja"
    template = read_text(file) if file.is_file() else config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template", template)
    if not isinstance(template, str | None):
        raise UserError(f"{folder}: chat_template must be text, or a list with a template named 'default'")
    if template and takes_languages(template) and _GEMMA_TURNS not in template:
        return _GEMMA_TURNS + template.removesuffix("\n") + "{% endif %}"
    return template or None


def plain_template(begin_of_text: str, end_of_text: str) -> str:
    """Return a base model's template: a line break after each turn, and the end-of-text token after an answer."""
    begin, end = (json.dumps(token, ensure_ascii=False) for token in (begin_of_text, end_of_text))
    turn = "{{ message.content + (" + end + " if message.role == 'assistant' else '') + '\\n' }}"
    return "{{ " + begin + " }}{% for message in messages %}" + turn + "{% endfor %}"


def with_fixed_defaults(template: str) -> str:
    """Turn thinking off and fix the date, so that the template gives other programs the prompts that it gave us."""
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}}\n"
        for name, value in _DEFAULTS.items()
        if name in template
    ]
    return "".join(line for line in lines if line not in template) + template


def with_addition(template: str, addition: str) -> str:
    """Return a template whose generation prompt ends with `addition`."""
    written = "{{ " + json.dumps(addition, ensure_ascii=False) + " if add_generation_prompt else '' }}"
    return template.removesuffix("\n") + written if addition else template  # Jinja drops a last line break


@cache
def _render(request: str) -> dict[str, Any]:
    """Run `template_process.py` on a request, and return its "texts" or its "error"."""
    command = [sys.executable, "-P", template_process.__file__]
    process = subprocess.run(command, input=request, capture_output=True, text=True)
    if process.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        return {"error": f"it does not end within the limit of {template_process.MAX_CPU_SECONDS} seconds"}
    if process.returncode:
        return {"error": f"its process ended with status {process.returncode}: {process.stderr.strip()[-200:]!r}"}
    return json.loads(process.stdout)


def _parse_frame(text: str) -> Frame:
    placeholders, start = [], 0
    for match in _MARKER_PATTERN.finditer(text):
        left, right = ("" if padding else None for padding in (match[1], match[3]))
        placeholders.append(Placeholder(text[start : match.start()], int(match[2]), left, right))
        start = match.end()
    return Frame(placeholders, text[start:])


class ChatTemplate(NamedTuple):
    text: str
    special_tokens: dict[str, str]
    folder: Path

    def frames(self, roles: Sequence[str], paddings: Sequence[str] = ("",)) -> list[Frame]:
        """Return a frame for each of the paddings, which are put around the last turn."""
        *earlier, last = ({"role": role, "content": _MARKER.format(number)} for number, role in enumerate(roles))
        conversations = [[*earlier, last | {"content": padding + last["content"] + padding}] for padding in paddings]
        reply = _render(json.dumps([self.text, self.special_tokens, conversations]))
        turns = f"the turns {', '.join(roles)}"
        if "error" in reply:
            raise UserError(f"{self.folder}: the chat template failed on {turns}: {reply['error']}")
        frames = [_parse_frame(text) for text in reply["texts"]]
        # A template for prompts alone may leave the answer out.
        all_turns = list(range(len(roles)))
        prompt_turns = all_turns[:-1] if roles[-1] == "assistant" else all_turns
        if sorted(placeholder.turn for placeholder in frames[0].placeholders) not in (prompt_turns, all_turns):
            raise UserError(f"{self.folder}: the chat template does not write each of {turns} exactly once")
        return frames

    def request(self, source_code: str, target_code: str) -> str | None:
        """Return what a template that `takes_languages` writes before the text, or None if it refuses the codes."""
        codes = {"source_lang_code": source_code, "target_lang_code": target_code}
        turn = {"role": "user", "content": [{"type": "text", "text": _MARKER.format(0), **codes}]}
        reply = _render(json.dumps([self.text, self.special_tokens, [[turn]]]))
        if "error" in reply:
            return None
        placeholders, end = _parse_frame(reply["texts"][0])
        (plain,), plain_end = self.frames(("user",))[0]
        if len(placeholders) != 1 or end != plain_end or not placeholders[0].before.startswith(plain.before):
            raise UserError(f"{self.folder}: the chat template takes language codes, but not as TranslateGemma's does")
        return placeholders[0].before.removeprefix(plain.before)

    def answer_frame(self) -> tuple[str, Placeholder, str]:
        """Return what follows the generation prompt: an addition to it, the answer's placeholder, and the end.

        An empty thinking block is such an addition. White space before the answer belongs to the answer.
        """
        generation_prompt = self.frames(("user",))[0].end
        answered, padded = self.frames(("user", "assistant"), ("", "\n"))
        gap, placeholder, end = "", Placeholder("", 0), ""
        if len(answered.placeholders) == 2:
            (_, (before, _, left, right)), end = answered
            gap = before.removeprefix(generation_prompt) if before.startswith(generation_prompt) else ""
            # Qwen3 strips line breaks alone.
            left = "\n" if left == "" and padded.placeholders == answered.placeholders else left
            right = "\n" if right == "" and padded.end == end else right
            placeholder = Placeholder("", 0, left, right)

        # A thinking block that the template leaves open is closed, since the answer follows at once.
        if thought := _OPEN_THOUGHT.search(generation_prompt + gap):
            bracket, name, space = thought.groups()
            return gap + f"\n\n{bracket}/{name}\n\n".removeprefix(space), placeholder, end
        addition = gap.rstrip(" ") if gap.strip() else ""
        return addition, placeholder._replace(before=gap.removeprefix(addition)), end
