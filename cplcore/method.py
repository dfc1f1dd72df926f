"""Cross-Preference Learning, in the order of the paper's Section 2, with its equations beside their code.

One model translates a sentence x alone, and with its context c. It samples candidates under both conditions, and a
metric scores them. Training then prefers the better candidates, both within each condition and across the two.

The options and pair selection use this file too, and need no PyTorch, so the losses import it only when called.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Protocol, TypeVar, get_args

if TYPE_CHECKING:
    from torch import Tensor

    from cpl_kernels._common.backends import Backend

# ---- The two conditions (Section 2.1) ----
#
#   sent   p(y | x)      the prompt holds the sentence alone
#   ctx    p(y | x, c)   the prompt also holds the text before it

Condition = Literal["sent", "ctx"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)

# ---- The four kinds of pair (Sections 2.2.2 and 2.2.3) ----
#
# y+ is a condition's best candidate and y- its worst. The winning condition w has the best of all candidates, and
# the other is the losing condition l.
#
#   kind          chosen   rejected   the paper's set
#   sent          y_s+     y_s-       P_s
#   ctx           y_c+     y_c-       P_c
#   cross-best    y_w+     y_l+       P_cr
#   cross-worst   y_w+     y_l-       P_cr

Kind = Literal["sent", "ctx", "cross-best", "cross-worst"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class ScoredText(Protocol):
    """A candidate translation."""

    text: str
    score: float
    condition: Condition | None  # None for one that the model did not write, such as the reference
    cut_off: bool  # by the length cap


_Candidate = TypeVar("_Candidate", bound=ScoredText)


@dataclass(frozen=True)
class ProposedPair(Generic[_Candidate]):
    kind: Kind
    condition: Condition  # of the chosen answer's prompt
    chosen: _Candidate
    rejected: _Candidate


def _score(candidate: ScoredText) -> float:
    return candidate.score


def _complete_then_score(candidate: ScoredText) -> tuple[bool, float]:
    """Rank by score, but put every complete candidate above one that was cut off, which is never chosen."""
    return not candidate.cut_off, candidate.score


def propose_pairs(
    candidates: Sequence[_Candidate], conditions: Container[str], cross_losers: Literal["all", "below"]
) -> Iterator[ProposedPair[_Candidate]]:
    """Yield up to one pair of each kind from a sentence's candidates. Among equal scores, the first is taken.

    A candidate that the model did not write competes in both conditions, but is never a cross pair's loser. With
    `cross_losers` "below", as in the authors' released code, a cross pair's loser must score below the winner.
    """
    sampled = {condition: [c for c in candidates if c.condition == condition] for condition in CONDITIONS}
    outside = [candidate for candidate in candidates if not candidate.condition]

    # Within a condition: its best against its worst.
    for condition in CONDITIONS:
        pool = sampled[condition] + outside
        if pool and condition in conditions:
            yield ProposedPair(condition, condition, max(pool, key=_complete_then_score), min(pool, key=_score))

    # Across the conditions: the best of all against the losing condition's best, and against its worst.
    if not all(sampled.values()):
        return
    winning = max(CONDITIONS, key=lambda condition: max(map(_complete_then_score, sampled[condition])))
    winner = max(sampled[winning] + outside, key=_complete_then_score)
    losers = sampled["ctx" if winning == "sent" else "sent"]
    if cross_losers == "below":
        losers = [loser for loser in losers if loser.score < winner.score]
    if losers:
        best, worst = max(losers, key=_score), min(losers, key=_score)
        yield ProposedPair("cross-best", winning, winner, best)
        if worst.text != best.text:
            yield ProposedPair("cross-worst", winning, winner, worst)


# ---- Which pairs are kept (Appendix A) ----


class PairFilters(NamedTuple):
    """The defaults are the paper's. Scores run from 0 to 1, so its margins of 0.2 to 10 points are divided by 100."""

    min_words: int = 6
    max_words: int = 100
    min_score: float = 0.3
    floor_on: Literal["both", "chosen"] = "both"  # which of the answers must score above `min_score`
    min_margin: float = 0.002
    max_margin: float = 0.1


_MARGIN_TOLERANCE = 1e-9


def reason_to_drop(pair: ProposedPair, filters: PairFilters, count_words: Callable[[str], float]) -> str | None:
    """Return the first filter that the pair fails, or None if it is kept."""
    chosen, rejected = pair.chosen, pair.rejected
    lengths = count_words(chosen.text), count_words(rejected.text)
    margin = chosen.score - rejected.score
    failed = {
        "cut off": chosen.cut_off,
        "same text": chosen.text == rejected.text,
        "too short": min(lengths) < filters.min_words,
        "too long": max(lengths) > filters.max_words,
        "score too low": (rejected if filters.floor_on == "both" else chosen).score <= filters.min_score,
        "margin too small": margin < filters.min_margin - _MARGIN_TOLERANCE,
        "margin too large": margin > filters.max_margin + _MARGIN_TOLERANCE,
    }
    return next((reason for reason, fails in failed.items() if fails), None)


# ---- The loss of one pair (Equations 1 and 4) ----


class PairLogprobs(NamedTuple):
    """What a loss is given: a micro-batch of pairs. The properties, `beta` and `nll` have a value for each pair.

    Pairs share answers, so each distinct answer is scored once, and a pair is two indices into `logprobs`.
    """

    logprobs: Tensor  # log p(y | x) of each answer under its own prompt, summed over its tokens
    indices: Tensor  # [2, pairs]: of the chosen and of the rejected answers
    lengths: Tensor  # [2, pairs]: their numbers of tokens
    beta: Tensor
    nll: Tensor  # -log p(y+ | x+): a mean over its tokens, or as --nll says
    backend: Backend
    reference: Tensor | None = None  # `logprobs` before the first step. For each pair, take `reference[indices]`
    target_margin: float = 0.0  # for SimPO

    @property
    def chosen(self) -> Tensor:
        return self.logprobs.index_select(0, self.indices[0])

    @property
    def rejected(self) -> Tensor:
        return self.logprobs.index_select(0, self.indices[1])

    @property
    def chosen_length(self) -> Tensor:
        return self.lengths[0]

    @property
    def rejected_length(self) -> Tensor:
        return self.lengths[1]


# A loss returns one value for each pair, from that pair alone, so that micro-batches cannot change the result.
PairLoss = Callable[[PairLogprobs], "Tensor"]


def cpo_loss(pairs: PairLogprobs) -> Tensor:
    """The CPO loss (Equation 1), and the cross-condition loss C-CPO (Equation 4).

        L_CPO(x, y+, y-)           = -log sigmoid(beta log p(y+ | x)  - beta log p(y- | x))  - log p(y+ | x)     (1)
        L_C-CPO({x+, x-}, y+, y-)  = -log sigmoid(beta log p(y+ | x+) - beta log p(y- | x-)) - log p(y+ | x+)    (4)

    They are one function, because every answer is scored under its own prompt: in a cross pair the two prompts differ.
    The last term is a mean over tokens under both presets, as in the authors' code. Only `--nll sum` gives the
    equations to the letter.
    """
    from cpl_kernels import preference_loss  # -log sigmoid(beta * (logprobs[chosen] - logprobs[rejected]))

    chosen, rejected = pairs.indices
    return preference_loss(pairs.logprobs, chosen, rejected, beta=pairs.beta, backend=pairs.backend) + pairs.nll


def dpo_loss(pairs: PairLogprobs) -> Tensor:
    """The baseline DPO (Rafailov et al., 2023): Equation 1 with log p - log p_reference, and by default no NLL."""
    from cpl_kernels import preference_loss

    chosen, rejected = pairs.indices
    losses = preference_loss(
        pairs.logprobs, chosen, rejected, beta=pairs.beta, reference=pairs.reference, backend=pairs.backend
    )
    return losses + pairs.nll


def simpo_loss(pairs: PairLogprobs) -> Tensor:
    """The baseline SimPO (Meng et al., 2024): Equation 1 with log p / length and a margin, and by default no NLL."""
    import torch

    from cpl_kernels import preference_loss

    means = torch.cat([pairs.chosen, pairs.rejected]) / pairs.lengths.flatten()
    chosen, rejected = torch.arange(len(means), device=means.device).chunk(2)
    losses = preference_loss(
        means, chosen, rejected, beta=pairs.beta, margin=pairs.target_margin, backend=pairs.backend
    )
    return losses + pairs.nll


class Loss(NamedTuple):
    function: PairLoss
    default_nll: str = "none"  # unless --nll is given. With "none", `PairLogprobs.nll` is zero
    needs_reference: bool = False  # whether `PairLogprobs.reference` must be computed
    margin_per_token: bool = False  # for the log alone: whether its `margin` compares means over tokens


# The choices of --loss. To add a loss, write its function above and give it a line here. Plain PyTorch on
# `pairs.chosen` and `pairs.rejected` will do: the kernel is only a faster sigmoid.
LOSSES = {
    "cpo": Loss(cpo_loss, default_nll="mean"),
    "dpo": Loss(dpo_loss, needs_reference=True),
    "simpo": Loss(simpo_loss, margin_per_token=True),
}


# ---- The loss of a step (Equations 2, 3 and 5) ----


def step_weights(
    counts: Mapping[str, int], kind_weights: Mapping[str, float], step_loss: Literal["kinds", "pairs"]
) -> dict[str, float]:
    """Return, for each kind, the weight of one pair's loss in a step that has `counts` pairs of each kind.

        L_intra = mean over sent pairs of L_CPO          + mean over ctx pairs of L_CPO               (2)
        L_cross = mean over cross-best pairs of L_C-CPO  + mean over cross-worst pairs of L_C-CPO     (3)
        L_CPL   = L_intra + L_cross                                                                   (5)

    So L_CPL is a weighted sum over the pairs, in which a pair weighs 1 / (the count of its kind). The counts are of the
    whole step, and known before any forward pass, so the losses of all micro-batches and ranks simply add up.

    `kind_weights` are all 1, except in ablations. The authors' released code takes one mean over all "pairs" instead.
    """
    total = sum(counts.values())
    return {kind: kind_weights[kind] / (count if step_loss == "kinds" else total) for kind, count in counts.items()}


# ---- Online training: GRPO (Shao et al., 2024), which is not in the paper ----
#
# A group is one prompt's samples. Each step draws new ones and updates once, so there is no ratio to clip.


def group_advantages(scores: Sequence[float], is_faulty: Sequence[bool]) -> tuple[list[float], list[float]]:
    """Return a group's rewards, and their advantages A = (reward - mean) / (standard deviation + 1e-4).

    An output that is no sound translation gets the group's lowest score, whatever the metric thinks of it.
    """
    rewards = [min(scores) if faulty else score for score, faulty in zip(scores, is_faulty, strict=True)]
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    return rewards, [(reward - mean) / spread for reward in rewards]


def grpo_loss(logprobs: Tensor, start_logprobs: Tensor, advantages: Tensor, kl: float) -> tuple[Tensor, Tensor]:
    """Return each output's loss and its KL term, summed over its tokens. The step's loss is the mean over all tokens.

        L(token) = -A l + kl (exp(d) - d - 1),    d = l_start - l

    l is the token's log-probability [outputs, tokens], and l_start is that under the adapter that training began with.
    """
    drift = start_logprobs - logprobs
    divergence = (drift.expm1() - drift).sum(1)
    return -advantages * logprobs.sum(1) + kl * divergence, divergence
