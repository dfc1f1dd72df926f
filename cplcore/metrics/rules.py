"""Rules that need no reference and no model: `placeholders` and `terms`."""

import re
from collections import Counter
from collections.abc import Sequence

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.termbase import MissingLanguage, read_termbase
from cplcore.metrics import UnsupportedDirection
from cplcore.metrics.base import RatioMetric, ScoresByName, Statistics
from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks
from cplcore.settings import Direction, MetricSettings

_PLACEHOLDER = re.compile(
    r"""
      </?\w[\w:.-]*(?:\s[^<>]*)?/?>                               # <b>, </b>, <br/>, <a href="x">, <0>
    | (?:https?://|ftp://|www\.)[!#-&(-;=?-Z\[\]_a-z~]*[A-Za-z0-9/_=~#%&+-]  # a URL, without the punctuation after it
    | \{\{[^{}]*\}\} | [$%#]\{[^{}]*\}                            # {{ name }}, ${x}, %{name}
    | \{[\w.\[\]-]*(?:[:!][^{}\s]*|,\s*\w+)?\}                    # {name}, {0:.2f}, {}, {count, number}
    | (?<![\d%])%(?:\d+\$|\(\w+\))?[-+#0]?\d*(?:\.\d+)?l{0,2}[sdifux@]  # %s, %1$s, %(name)s, %.2f; not 100%ig
    | &(?:[A-Za-z][A-Za-z0-9]+|\#\d+|\#[xX][0-9A-Fa-f]+);          # &amp;, &#39;
    """,
    re.VERBOSE,
)


def placeholders(text: str) -> Counter[str]:
    """Count a text's placeholders, tags, entities and URLs."""
    return Counter(_PLACEHOLDER.findall(text))


class _Rule(RatioMetric):
    """A rule counts, for each output, the checks that it passes and the checks that there are."""

    is_journaled = needs_reference = False
    needs_source = True

    def check(self, sentence: Sentence, output: str) -> tuple[int, int]:
        raise NotImplementedError

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        return self._table(list(map(self.check, sentences, outputs)))

    def counts(self, sums: Statistics) -> dict[str, int]:
        return {"missed": round(sums[1] - sums[0])}

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        return {self.name: [passed / total if total else 1.0 for passed, total in map(self.check, sentences, outputs)]}


class Placeholders(_Rule):
    """The share of outputs that have each of their source's placeholders as often as it does, and no other."""

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        self.name = self.signature = name

    def check(self, sentence: Sentence, output: str) -> tuple[int, int]:
        return (placeholders(output) == placeholders(sentence.src), 1) if sentence.src.strip() else (0, 0)


class Terms(_Rule):
    """Of the termbase's terms in the sources, the share whose translation is in the output."""

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        if not settings.termbase:
            raise UserError("the metric terms needs --termbase")
        direction = Direction(settings.language("src_lang", name), settings.language("tgt_lang", name))
        try:
            self._termbase = read_termbase(settings.termbase, direction)
        except MissingLanguage as error:
            raise UnsupportedDirection(str(error)) from None
        self.name, self.signature = name, f"{name}|termbase:{self._termbase.signature}"

    def check(self, sentence: Sentence, output: str) -> tuple[int, int]:
        terms = self._termbase.find(sentence.src)
        return self._termbase.count_translated(terms, output), len(terms)
