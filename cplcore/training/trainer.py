"""One optimizer step: its micro-batches, their loss, and the update.

A step's data is a list of `Group`s (see `examples.py`). A group is one sentence's examples, which share prompts and so
stay in one forward pass. The host queues all of a step, the update included, without waiting for the device.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from cpl_kernels._common.backends import Backend
from cplcore.method import KINDS, LOSSES, PairLogprobs, PairLoss, grpo_loss, step_weights
from cplcore.model.costs import fit_passes, footprint, gpu_capacity
from cplcore.model.lora import adapter_cast_once, adapter_weights, lora_dropout
from cplcore.model.network import Network, network_dropout
from cplcore.model.tensors import full_tensor
from cplcore.runtime.devices import DeviceEvent, peak_memory_bytes, peak_tflops, to_device
from cplcore.runtime.errors import UserError, log
from cplcore.settings import TrainSettings
from cplcore.training.examples import Group, completion_key, concatenate_groups
from cplcore.training.parallel import DataParallel
from cplcore.training.schedule import passes_by_rank

# A micro-batch reports the sum of each of these over its examples of each kind.
STATISTICS = ("weighted_loss", "loss", "nll", "accuracy", "margin", "chosen_logprob", "rejected_logprob")
_ANSWER_STATISTICS = (*STATISTICS[:3], "kl")  # in their place, where an example is one answer
TOTALS_SHAPE = (len(KINDS), len(STATISTICS))
_TOTALS_SIZE = math.prod(TOTALS_SHAPE)
_TIE = 1e-4  # DPO's margins begin at 0 but for rounding, which must not pass for accuracy


class StepObjective:
    """The weight of each example in a step's loss, from the examples of all ranks.

    With a `pair_loss`, an example is a pair. Without, it is one answer, and its loss is its NLL or GRPO's.
    """

    def __init__(
        self,
        groups: list[Group],
        settings: TrainSettings,
        pair_loss: PairLoss | None,
        reference: dict[str, float] | None = None,
    ) -> None:
        self.settings, self.pair_loss, self.reference = settings, pair_loss, reference
        self.examples = Counter(example.kind for group in groups for example in group.examples)
        self.kinds = sorted(self.examples)
        # The loss is a mean over examples, or in SFT and GRPO over the answers' tokens.
        self.per_token = not pair_loss and settings.nll == "mean"
        self.counts = Counter[str]()
        for group in groups:
            for example in group.examples:
                self.counts[example.kind] += len(group.completions[example.indices[0]].answer) if self.per_token else 1
        kind_weights = {kind: settings.kind_weight(kind) for kind in self.kinds}
        self.weights = step_weights(self.counts, kind_weights, settings.step_loss if pair_loss else "pairs")

    def metrics(self, totals: list[float]) -> dict[str, float]:
        """Return the step's line in metrics.jsonl, from the statistics summed over all micro-batches and ranks."""
        sums, noun = np.reshape(totals, TOTALS_SHAPE), self.settings.noun
        column = (STATISTICS if self.pair_loss else _ANSWER_STATISTICS).index
        names: Sequence[str] = STATISTICS[1:]
        if self.settings.is_online:
            names, noun = ("loss", "nll", "kl") if self.settings.kl else ("loss", "nll"), "samples"
        elif not self.pair_loss:  # a smoothed loss is no likelihood
            names = ("loss",) if self.settings.label_smoothing else ("loss", "nll")
        metrics = {name: sums[:, column(name)].sum() / self.counts.total() for name in names}
        metrics |= {"loss": sums[:, 0].sum(), noun: self.examples.total()}
        for kind, row in zip(self.kinds, sums, strict=False):
            metrics |= {f"{kind}/{name}": row[column(name)] / self.counts[kind] for name in names}
            metrics[f"{kind}/{noun}"] = self.examples[kind]
        return {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}


class MicroBatch:
    """The examples of one forward pass, as tensors on the device."""

    def __init__(self, groups: list[Group], objective: StepObjective, network: Network, device: torch.device) -> None:
        self.objective = objective
        self.completions, examples = concatenate_groups(groups)
        self.packed = network.pack(self.completions, device)
        self.reference: Tensor | None = None  # DPO's sums, or GRPO's log-probability of each token
        if objective.reference:
            reference = [objective.reference[completion_key(completion)] for completion in self.completions]
            self.reference = to_device(reference, device, torch.float32)
        indices = np.transpose([example.indices for example in examples])  # [2, pairs], or [1, examples] in SFT
        self.indices = to_device(indices.copy(), device)

        lengths = np.array([len(completion.answer) for completion in self.completions])[indices]
        nll_is_mean = objective.settings.nll != "sum" and not objective.per_token
        nll_scale = 1 / lengths[0] if nll_is_mean else np.ones(len(examples))
        weights = [objective.weights[example.kind] for example in examples]
        betas, advantages = [example.beta for example in examples], [example.advantage for example in examples]
        table = to_device(
            np.array([nll_scale, weights, betas, advantages, *lengths]), device, torch.float32
        )  # one copy
        (self.nll_scale, self.weights, self.beta, self.advantages), self.lengths = table[:4], table[4:]
        kind_mask = np.arange(len(KINDS))[:, None] == [objective.kinds.index(example.kind) for example in examples]
        self.kind_mask = to_device(kind_mask, device, torch.float32)

    def loss(self, token_logprobs: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
        """Return this micro-batch's part of the step's loss, and its statistics."""
        settings, pair_loss = self.objective.settings, self.objective.pair_loss
        logprobs = token_logprobs.sum(1)
        nll = -logprobs.index_select(0, self.indices[0]) * self.nll_scale
        losses, more_statistics = nll, [torch.zeros_like(nll)] * 4
        if settings.is_online:  # each example has an answer of its own, in the same order
            start = token_logprobs.detach() if self.reference is None else self.reference
            losses, more_statistics[0] = grpo_loss(token_logprobs, start, self.advantages, settings.kl)
        elif pair_loss:
            nll_term = torch.zeros_like(nll) if settings.nll == "none" else nll
            pairs = PairLogprobs(
                logprobs,
                self.indices,
                self.lengths,
                self.beta,
                nll_term,
                backend,
                self.reference,
                settings.target_margin,
            )
            losses = pair_loss(pairs)
            more_statistics = self._pair_statistics(logprobs.detach()[self.indices])
        weighted = losses * self.weights
        statistics = torch.stack([weighted, losses, nll, *more_statistics]).detach()
        return weighted.sum(), (self.kind_mask[:, None] * statistics).sum(2)

    def _pair_statistics(self, logprobs: Tensor) -> list[Tensor]:
        """Return the last four `STATISTICS` of each pair, from its two answers' log-probabilities [2, pairs]."""
        rewards = logprobs if self.reference is None else logprobs - self.reference[self.indices]
        if LOSSES[self.objective.settings.loss].margin_per_token:
            rewards = rewards / self.lengths
        margin = self.beta * (rewards[0] - rewards[1])
        return [(margin > _TIE).float(), margin, *logprobs]


@dataclass(frozen=True)
class Step:
    groups: list[Group]  # of all ranks
    objective: StepObjective
    batches: list[MicroBatch]  # of this rank
    fillers: list[MicroBatch]  # run with weight 0, since FSDP needs as many passes on every rank
    number: int = 0  # in the run, which seeds its dropout masks


@dataclass(frozen=True)
class QueuedStep:
    step: Step
    lr: float
    results: Tensor  # on the host, and filled once the device has reached `done`
    done: DeviceEvent


def all_reduce_length(world_size: int) -> int:
    """Count the numbers that a step sums over the ranks: the statistics, tokens, FLOPs, and each rank's memory."""
    return _TOTALS_SIZE + 2 + world_size


class Trainer:
    def __init__(
        self,
        parallel: DataParallel,
        dtype: torch.dtype,
        settings: TrainSettings,
        custom_loss: PairLoss | None,
        needed_tokens: int = 0,
    ) -> None:
        """A pass must have room for `needed_tokens`."""
        self.parallel, self.settings, self._needed_tokens = parallel, settings, needed_tokens
        self.packed_pass, self.network = parallel.packed_pass, parallel.packed_pass.network
        self.ranks, self.device = parallel.ranks, parallel.ranks.device
        self.pair_loss = (custom_loss or LOSSES[settings.loss].function) if settings.on_pairs else None
        self.reference: dict[str, float] | None = None  # DPO's log-probabilities, by `completion_key`
        needs_start = settings.is_online and settings.kl > 0
        self.start_weights = [weight.detach().clone() for weight in parallel.parameters] if needs_start else []
        self.peak_tflops = settings.peak_tflops or peak_tflops(self.device, dtype)
        self.optimizer = torch.optim.AdamW(
            parallel.parameters, settings.lr, (0.9, settings.adam_beta2), weight_decay=settings.weight_decay, fused=True
        )
        # As under a GradScaler, the fused update does nothing while this is 1. Once set, it stays, so a step that
        # was queued behind a failed one changes no weight either.
        self._found_inf = self.optimizer.found_inf = torch.zeros((), device=self.device)  # type: ignore[attr-defined]
        self.ranks.all_reduce_sum(torch.zeros(1, device=self.device))  # so that NCCL has taken its memory
        self._footprint = partial(footprint, self.network, dtype, self.device, self.ranks.size, settings.lora_dropout)
        self.reserve_memory(0)

    def reserve_memory(self, size: int) -> None:
        """Choose the tokens of a micro-batch so that `size` bytes of the device stay free for other work."""
        if (capacity := gpu_capacity(self.device)) is not None:
            capacity = min(self.ranks.gather(capacity - size))
        had_checkpointing = self.network.activation_checkpointing
        _, budget = fit_passes(self.network, self._footprint, capacity, self._needed_tokens)
        self.token_budget = self.settings.micro_batch_tokens or budget
        if self.network.activation_checkpointing != had_checkpointing:
            log.info("a pass of %d tokens would not fit, so chose --activation-checkpointing", self._needed_tokens)

    def prepare(self, groups: list[Group], number: int = 0) -> Step:
        """Pack this rank's share of a step. The loop calls this while the device is busy with the step before."""
        objective = StepObjective(groups, self.settings, self.pair_loss, self.reference)
        rank_plans = passes_by_rank(groups, self.ranks.size, self.token_budget)
        rank_plan = rank_plans[self.ranks.rank]
        batches = [MicroBatch(members, objective, self.network, self.device) for members in rank_plan]
        missing = max(map(len, rank_plans)) - len(rank_plan) if self.parallel.in_lockstep else 0
        smallest = min((group for plan in rank_plans for batch in plan for group in batch), key=attrgetter("tokens"))
        fillers = [MicroBatch([smallest], objective, self.network, self.device) for _ in range(missing)]
        return Step(groups, objective, batches, fillers, number)

    def _forward_backward(self, step: Step, with_dropout: bool = False) -> Tensor:
        """Run this rank's micro-batches, backward too if gradients are on. Return their summed statistics."""
        network, settings = self.network, self.settings
        lora_rate, layer_rate = (settings.lora_dropout, settings.dropout) if with_dropout else (0.0, 0.0)
        totals = torch.zeros(TOTALS_SHAPE, device=self.device)
        if self.start_weights:  # GRPO's second pass: the same base weights, with the adapter as it began
            start_adapter = adapter_weights(self.parallel.parameters, self.start_weights)
            with torch.no_grad(), start_adapter, adapter_cast_once(network):
                for batch in step.batches:
                    batch.reference = self.packed_pass(batch.packed)
        with adapter_cast_once(network):
            for index, batch in enumerate(step.batches + step.fillers):
                seed = settings.seed, (step.number, self.ranks.rank, index)
                with lora_dropout(network, lora_rate, *seed), network_dropout(network, layer_rate, *seed):
                    loss, statistics = batch.loss(self.packed_pass(batch.packed), network.kernels.pairs)
                    is_filler = index >= len(step.batches)
                    if not is_filler:
                        totals += statistics
                    if loss.requires_grad:
                        (loss * (0.0 if is_filler else self.parallel.gradient_scale)).backward()
        return totals.flatten()

    def _usage(self, step: Step) -> Tensor:
        """Return this rank's tokens, FLOPs / 1e12 and peak memory, laid out to be summed over the ranks."""
        tokens = sum(batch.packed.size for batch in step.batches)
        flops = sum(self.network.useful_flops(batch.packed) for batch in step.batches)
        memory = [0] * self.ranks.size
        memory[self.ranks.rank] = peak_memory_bytes(self.device)
        return to_device([tokens, flops / 1e12, *memory], self.device, torch.float32)

    def _clip_grad_norm(self) -> Tensor:
        return full_tensor(torch.nn.utils.clip_grad_norm_(self.parallel.parameters, self.settings.max_grad_norm))

    def launch(self, step: Step, lr: float) -> QueuedStep:
        """Queue the step's passes, the sum over the ranks and the update. `finish` reads the result."""
        self.parallel.zero_grad()
        totals = self._forward_backward(step, with_dropout=True)
        sums = self.parallel.reduce(torch.cat([totals, self._usage(step)]))
        loss, grad_norm = sums[:_TOTALS_SIZE].view(TOTALS_SHAPE)[:, 0].sum(), self._clip_grad_norm()
        self._found_inf.masked_fill_(~(loss + grad_norm).isfinite(), 1)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        results = torch.cat([sums, grad_norm[None], self._found_inf[None]])
        results = results.to("cpu", non_blocking=True) if results.is_cuda else results
        return QueuedStep(step, lr, results, DeviceEvent(self.device))

    def finish(self, queued: QueuedStep) -> dict[str, float]:
        """Wait for that step alone, and return its metrics. Raise if its loss or gradient was not finite."""
        queued.done.wait()
        step, results = queued.step, queued.results.tolist()
        tokens, teraflops, *memory, grad_norm, found_inf = results[_TOTALS_SIZE:]
        metrics = step.objective.metrics(results[:_TOTALS_SIZE])
        if found_inf:
            raise UserError(
                f"the loss ({metrics['loss']:.4g}) or its gradient (norm {grad_norm:.4g}) is not finite, so the "
                f"weights were left as they were. Sentences (document#index): {', '.join(self._non_finite(step))}"
            )
        metrics |= {"lr": queued.lr, "grad_norm": grad_norm, "tokens": int(tokens)}
        return metrics | {"teraflops": teraflops, "peak_memory_gb": max(memory) / 1e9}

    def throughput(self, metrics: dict[str, float], seconds: float) -> dict[str, float]:
        throughput = {"tokens_per_second": metrics["tokens"] / seconds}
        if self.peak_tflops:
            throughput["mfu"] = metrics["teraflops"] / (seconds * self.ranks.size * self.peak_tflops)
        return throughput

    def _non_finite(self, step: Step) -> list[str]:
        """Name the sentences that are not finite when run alone, or else all of the step's. Every rank tries all."""
        names = []
        for group in step.groups:
            self.parallel.zero_grad()
            batch = MicroBatch([group], step.objective, self.network, self.device)
            totals = self._forward_backward(Step([group], step.objective, [batch], []))
            if not (totals.sum() + self._clip_grad_norm()).isfinite():
                names.append(group.name)
        return names or [group.name for group in step.groups]

    @torch.no_grad()
    def logprobs(self, groups: list[Group]) -> dict[str, float]:
        """Return the summed log-probability of each of this rank's answers, by `completion_key`."""
        step = self.prepare(groups)
        with adapter_cast_once(self.network):
            sums = [self.packed_pass(batch.packed).sum(1) for batch in step.batches + step.fillers]
        return {
            completion_key(completion): logprob
            for batch, logprobs in zip(step.batches, sums, strict=False)
            for completion, logprob in zip(batch.completions, logprobs.tolist(), strict=True)
        }

    @torch.no_grad()
    def validate(self, groups: list[Group]) -> dict[str, float]:
        """Return the metrics of `groups` taken as one step, with no update."""
        step = self.prepare(groups)
        totals = self._forward_backward(step)
        self.ranks.all_reduce_sum(totals)
        return step.objective.metrics(totals.tolist())
