"""The loss of a step, split into micro-batches whose losses simply add up.

Every mean is over the whole step. Its counts are known before any forward pass, so each example gets its final
weight at once, and neither the cut into micro-batches nor the number of ranks changes the result.
"""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from cpl_kernels._common.backends import Backend
from cplcore.model.network import Network
from cplcore.model.packing import Completion
from cplcore.preference.records import KINDS
from cplcore.runtime.devices import to_device
from cplcore.training.groups import Group, completion_key
from cplcore.training.losses import LOSSES
from cplcore.training.losses.base import PairLogprobs, PairLoss
from cplcore.training.settings import TrainSettings

# A micro-batch reports, for each kind, the sum over its examples of each of these.
STATISTICS = ("weighted_loss", "loss", "nll", "accuracy", "margin", "chosen_logprob", "rejected_logprob")
_TIE = 1e-4  # DPO's margins begin at 0 but for rounding, which must not pass for accuracy
TOTALS_SHAPE = (len(KINDS), len(STATISTICS))


class StepObjective:
    def __init__(
        self,
        groups: list[Group],
        settings: TrainSettings,
        pair_loss: PairLoss | None,
        reference: dict[str, float] | None = None,
    ) -> None:
        """Without a `pair_loss`, an example is one answer, and its loss is its NLL."""
        self.settings, self.pair_loss, self.reference = settings, pair_loss, reference
        self.examples = Counter(term.kind for group in groups for term in group.terms)
        self.kinds = sorted(self.examples)
        # What the loss is a mean over: pairs, or in SFT the answers' tokens.
        self.per_token = not pair_loss and settings.nll == "mean"
        self.units = Counter[str]()
        for group in groups:
            for term in group.terms:
                self.units[term.kind] += len(group.completions[term.sides[0]].answer) if self.per_token else 1
        by_kind = pair_loss and settings.step_loss == "kinds"
        self.weights = {
            kind: settings.kind_weight(kind) / (units if by_kind else self.units.total())
            for kind, units in self.units.items()
        }

    def summary(self, totals: list[float]) -> dict[str, float]:
        """The step's line in metrics.jsonl, from the statistics summed over all micro-batches and ranks."""
        sums = np.reshape(totals, TOTALS_SHAPE)
        of_answers = ("loss",) if self.settings.label_smoothing else ("loss", "nll")  # a smoothed loss is no likelihood
        noun, names = self.settings.noun, STATISTICS[1:] if self.pair_loss else of_answers
        line = {name: sums[:, STATISTICS.index(name)].sum() / self.units.total() for name in names}
        line |= {"loss": sums[:, 0].sum(), noun: self.examples.total()}
        for kind, row in zip(self.kinds, sums, strict=False):
            line |= {f"{kind}/{name}": row[STATISTICS.index(name)] / self.units[kind] for name in names}
            line[f"{kind}/{noun}"] = self.examples[kind]
        return {name: value if isinstance(value, int) else float(value) for name, value in line.items()}


class MicroBatch:
    def __init__(self, groups: list[Group], objective: StepObjective, model: Network, device: torch.device) -> None:
        self.objective, settings = objective, objective.settings
        completions: list[Completion] = []
        sides = []
        for group in groups:
            sides += [[len(completions) + side for side in term.sides] for term in group.terms]
            completions += group.completions
        self.completions, self.packed = completions, model.pack(completions, device)
        self.reference = None
        if objective.reference:
            self.reference = to_device(
                [objective.reference[completion_key(own)] for own in completions], device, torch.float32
            )
        self.sides = to_device(np.transpose(sides).copy(), device)  # [2, pairs]; [1, examples] in SFT

        terms = [term for group in groups for term in group.terms]
        lengths = np.array([len(completion.answer) for completion in completions])[np.transpose(sides)]
        nll_scale = 1 / lengths[0] if settings.nll != "sum" and not objective.per_token else np.ones(len(terms))
        per_term = [nll_scale, [objective.weights[term.kind] for term in terms], [term.beta for term in terms]]
        table = to_device(np.array([*per_term, *lengths]), device, torch.float32)
        (self.nll_scale, self.weights, self.beta), self.lengths = table[:3], table[3:]
        is_of_kind = np.arange(len(KINDS))[:, None] == [objective.kinds.index(term.kind) for term in terms]
        self.is_of_kind = to_device(is_of_kind, device, torch.float32)

    def loss(self, token_logprobs: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        """This micro-batch's part of the step's loss, and its statistics."""
        logprobs = token_logprobs.sum(1)
        chosen = logprobs.index_select(0, self.sides[0])
        nll = -chosen * self.nll_scale
        losses, of_pairs = nll, [torch.zeros_like(nll)] * 4
        if pair_loss := self.objective.pair_loss:
            settings = self.objective.settings
            nll_term = torch.zeros_like(nll) if settings.nll == "none" else nll
            losses = pair_loss(
                PairLogprobs(
                    logprobs,
                    self.sides,
                    self.lengths,
                    self.beta,
                    nll_term,
                    backend,
                    self.reference,
                    settings.target_margin,
                )
            )
            sides = logprobs.detach()[self.sides]
            compared = sides if self.reference is None else sides - self.reference[self.sides]
            margin = self.beta * torch.sub(*compared / self.lengths if LOSSES[settings.loss].per_token else compared)
            of_pairs = [(margin > _TIE).float(), margin, *sides]
        weighted = losses * self.weights
        statistics = torch.stack([weighted, losses, nll, *of_pairs]).detach()
        return weighted.sum(), (self.is_of_kind[:, None] * statistics).sum(2)
