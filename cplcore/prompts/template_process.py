"""The program that renders a chat template: a request in JSON on its input, the texts or an error on its output.

Jinja's sandbox keeps a template from Python and from files. Only a process of its own bounds its time and memory.
It imports nothing of ours, so that it starts quickly.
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
_LARGEST_FACTOR = 10_000


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Refuses a huge `'x' * n` or `n ** n` at once."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = (abs(side) if isinstance(side, int | float) else len(side) for side in (left, right))
        if max(sizes) > _LARGEST_FACTOR:
            _refuse(f"an operand of {operator} is larger than {_LARGEST_FACTOR}")
        return super().call_binop(context, operator, left, right)


def _render(template: str, special_tokens: dict[str, str], conversations: list[list[dict[str, str]]]) -> list[str]:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **layout: json.dumps(value, **{"ensure_ascii": False, **layout})
    environment.globals.update(
        special_tokens, raise_exception=_refuse, strftime_now=TEMPLATE_DATE.strftime, enable_thinking=False, tools=None
    )
    # transformers' own {% generation %} block only marks the answer.
    template = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), template)
    render = environment.from_string(template).render
    texts = [render(messages=turns, add_generation_prompt=turns[-1]["role"] == "user") for turns in conversations]
    if max(map(len, texts)) > MAX_CHARACTERS:
        _refuse(f"it writes more than the limit of {MAX_CHARACTERS:,} characters")
    return texts


def _reply() -> dict[str, Any]:
    until = round(time.process_time()) + MAX_CPU_SECONDS  # starting Python is not the template's time
    resource.setrlimit(resource.RLIMIT_CPU, (until, until))
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEGABYTES * 2**20, MAX_MEGABYTES * 2**20))
    try:
        return {"texts": _render(*json.load(sys.stdin))}
    except MemoryError:
        return {"error": f"it needs more than the limit of {MAX_MEGABYTES} MiB of memory"}
    except Exception as error:  # a template is a program: it can raise anything
        return {"error": str(error)[:500]}


if __name__ == "__main__":
    print(json.dumps(_reply()))
