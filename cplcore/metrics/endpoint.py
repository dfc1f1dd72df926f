"""Asking an LLM at an OpenAI-compatible endpoint, with every usable reply kept on disk."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import diskcache
import openai

from cplcore.runtime.errors import UserError, log
from cplcore.runtime.files import cache_folder, digest, naming_write_errors

# Not OPENAI_API_KEY, which must not go to whichever address is named.
KEY_VARIABLE = "CPL_JUDGE_KEY"
RETRIES = 4  # after a time-out, a lost connection, or status 408, 409, 429 or 5xx, with growing waits
TIMEOUT_SECONDS = 300
# Refusals of one text, as opposed to faults of the whole set-up.
_REFUSALS = (
    *("content_filter", "content_policy_violation", "invalid_prompt", "invalid_model_output"),
    *("context_length_exceeded", "maximum context length", "string_above_max_length"),
)

Messages = list[dict[str, str]]
_Answer = TypeVar("_Answer")


def _error_in(body: Any) -> Any:
    """What a gateway says of a failure: in place of the choices, or within the first."""
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"choices": [{"finish_reason": "error"}, *_]} | {"choices": []}:
            return body
    return None


def _correct_status(response: Any) -> None:
    """A gateway sends status 200 before it knows the outcome. With the true one, the client retries as it should."""
    response.read()
    with suppress(ValueError):  # no JSON
        if response.status_code == 200 and (error := _error_in(response.json())):
            code = str(error.get("code") if isinstance(error, dict) else "")
            is_refusal = any(sign in str(error) for sign in _REFUSALS)
            response.status_code = 400 if is_refusal else int(code) if re.fullmatch(r"[45]\d\d", code) else 502


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        self.url, self.model = url.rstrip("/").removesuffix("/chat/completions"), model
        self.place = self.url.partition("//")[2]
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds characters that no key has")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=TIMEOUT_SECONDS,
            # No redirects: texts go to the named address alone.
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"response": [_correct_status]}),
        )
        with naming_write_errors(cache_folder("judge")):
            self._cache = diskcache.Cache(cache_folder("judge"), eviction_policy="none")
        self._takes_temperature = True

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _request(self, messages: Any, temperature: float) -> str | None:
        """None where the text is refused or the reply cut off, as it would be again."""
        settings: dict[str, Any] = {"temperature": temperature} if self._takes_temperature else {}
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, **settings)
            choice = reply.choices[0]
            text = choice.message.content
        except openai.APIError as error:
            said = _error_in(error.body) or error.body or ""
            cause = self._without_key(" ".join(f"{error.message.partition(' - ')[0]} {said}".split()))
            if isinstance(error, openai.BadRequestError) and any(sign in cause for sign in _REFUSALS):
                return None
            if isinstance(error, openai.BadRequestError) and settings and "temperature" in cause:
                log.warning("%s takes no temperature of %g, so it judges at its own default", self.model, temperature)
                self._takes_temperature = False
                return self._request(messages, temperature)
            advice = f"; is {KEY_VARIABLE} set to its key?" if getattr(error, "status_code", 0) in (401, 403) else ""
            raise UserError(
                f"the judge at {self.url} failed (its replies so far are kept): {cause[:300]}{advice}"
            ) from None
        except (AttributeError, TypeError, IndexError, ValueError):
            raise UserError(f"{self.url} does not answer as an OpenAI-compatible endpoint; see --judge-url") from None
        # A number at the end of a cut-off reply may be half of one.
        if choice.finish_reason in ("length", "content_filter") or getattr(choice.message, "refusal", None):
            return None
        return self._without_key(text) if isinstance(text, str) else ""

    def _reply(self, messages: Messages, temperature: float) -> str | None:
        """An empty one is a passing fault of the server's."""
        replies = (self._request(messages, temperature) for _ in range(1 + RETRIES))
        return next((reply for reply in replies if reply is None or reply.strip()), None)

    def ask(
        self, messages: Messages, read: Callable[[str], _Answer | None], temperatures: Sequence[float] = (0,)
    ) -> _Answer | None:
        """What `read` finds in a reply, at the first temperature at which it finds anything. Only that one is kept."""
        keys = {own: digest([self.url, self.model, messages, *[own] * bool(own)]) for own in temperatures}
        for key in keys.values():
            if (answer := read(self._cache.get(key, ""))) is not None:
                return answer
        for temperature, key in keys.items():
            if (reply := self._reply(messages, temperature)) is None:
                break
            if (answer := read(reply)) is not None:
                self._cache[key] = reply
                return answer
        return None
