"""The program that renders a chat template. It reads a JSON request, and prints the texts or an error as JSON.

A model's template is untrusted code. Jinja's sandbox keeps it away from Python and from files, but only a separate
process can limit its time and memory. This file imports nothing of ours, so that it starts quickly.
"""

import json
import re
import resource
import sys
import time
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Llama 3.1's fixed date. With today's, the same command would give other tokens tomorrow.
TEMPLATE_DATE = date(2024, 7, 26)
MAX_CPU_SECONDS, MAX_MEGABYTES, MAX_CHARACTERS = 2, 256, 1_000_000
_MAX_OPERAND = 10_000


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A sandbox that refuses a huge `'x' * n` or `n ** n` at once, even where memory cannot be limited."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = (abs(side) if isinstance(side, int | float) else len(side) for side in (left, right))
        if max(sizes) > _MAX_OPERAND:
            _refuse(f"an operand of {operator} is larger than {_MAX_OPERAND}")
        return super().call_binop(context, operator, left, right)


def _render(template: str, special_tokens: dict[str, str], conversations: list[list[dict[str, str]]]) -> list[str]:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(
        special_tokens, raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime, enable_thinking=False, tools=None
    )
    # transformers' {% generation %} block only marks the answer.
    template = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), template)
    render = environment.from_string(template).render
    texts = [render(messages=turns, add_generation_prompt=turns[-1]["role"] == "user") for turns in conversations]
    if max(map(len, texts)) > MAX_CHARACTERS:
        _refuse(f"it writes more than the limit of {MAX_CHARACTERS:,} characters")
    return texts


def _render_within_limits() -> dict[str, Any]:
    deadline = round(time.process_time()) + MAX_CPU_SECONDS  # starting Python is not the template's time
    resource.setrlimit(resource.RLIMIT_CPU, (deadline, deadline))
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEGABYTES * 2**20, MAX_MEGABYTES * 2**20))
    try:
        return {"texts": _render(*json.load(sys.stdin))}
    except MemoryError:
        return {"error": f"it needs more than the limit of {MAX_MEGABYTES} MiB of memory"}
    except Exception as error:  # a template is a program: it can raise anything
        return {"error": str(error)[:500]}


if __name__ == "__main__":
    print(json.dumps(_render_within_limits()))
