"""Asking an LLM at an OpenAI-compatible endpoint, with every reply kept on disk."""

import os
from typing import Any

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
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # texts go to the named address alone
        )
        with naming_write_errors(cache_folder("judge")):
            self._cache = diskcache.Cache(cache_folder("judge"), eviction_policy="none")
        self._takes_temperature = True

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _request(self, messages: Any, temperature: float) -> str:
        settings: dict[str, Any] = {"temperature": temperature} if self._takes_temperature else {}
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, **settings)
            choice = reply.choices[0]
            text = choice.message.content
        except openai.APIError as error:
            cause = self._without_key(" ".join(f"{error.message.partition(' - ')[0]} {error.body or ''}".split()))
            if isinstance(error, openai.BadRequestError) and any(sign in cause for sign in _REFUSALS):
                return ""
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
        return self._without_key(text) if isinstance(text, str) and choice.finish_reason != "length" else ""

    def ask(self, messages: Messages, temperature: float = 0) -> str:
        """The reply; empty if there was none, or not a whole one."""
        key = digest([self.url, self.model, messages, *[temperature] * bool(temperature)])
        if (reply := self._cache.get(key)) is None:
            reply = self._cache[key] = self._request(messages, temperature)
        return reply
