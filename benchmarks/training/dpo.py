"""How fast is DPO? Time an epoch, with its reference pass, beside TRL's DPOTrainer on the same tokens and weights.

python -m benchmarks.training.dpo
"""

from functools import partial
from itertools import islice, product
from statistics import median

from tabulate import tabulate

from benchmarks.support import harness, models, steps, workload
from benchmarks.support.trl_trainers import run_dpo
from cplcore.model.decoder import Decoder
from cplcore.runtime.ranks import Ranks
from cplcore.training.checkpoints import reference_logprobs
from cplcore.training.examples import Group, count_examples
from cplcore.training.schedule import Plan, endless_steps, steps_per_epoch


def our_epoch(model: Decoder, groups: list[Group], step_size: int) -> float:
    """Return the seconds of an epoch at a learning rate of 0."""
    trainer = steps.make_trainer(model, Ranks(model.head.device.type), None, loss="dpo", nll="none")
    plan = Plan(groups, [], step_size, steps_per_epoch(groups, step_size), 0.0)

    def epoch() -> None:
        trainer.reference = reference_logprobs(trainer, plan, "", None)
        for step in map(trainer.prepare, islice(endless_steps(groups, step_size, 0), plan.steps)):
            trainer.finish(trainer.launch(step, lr=0.0))

    return harness.seconds(epoch, trainer.device)


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/dpo.json")
    models.add_argument(parser)
    workload.add_arguments(parser)
    add = parser.add_argument
    add("--steps", type=int, default=1, help="in the epoch")
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4])
    add("--repeats", type=int, default=2)
    arguments = parser.parse_args()

    model, raw_config = models.model_to_time(arguments.model, device)
    steps.add_lora(model)
    intra = workload.intra_pairs(workload.from_arguments(arguments, model.config.vocab_size))
    groups = workload.typical_slice(intra, arguments.batch_size * arguments.steps)

    def trl_epoch(batch_size: int, precompute: bool, data: list[Group] = groups) -> float:
        peer = steps.as_peft(model, raw_config)
        pairs = steps.completion_pairs(data)
        return run_dpo(peer, pairs, batch_size, arguments.batch_size, precompute_ref_log_probs=precompute).seconds

    our_epoch(model, groups[:1], 1)  # the warm-ups
    trl_epoch(1, False, groups[:1])
    tried = {choice: trl_epoch(*choice) for choice in product(arguments.peer_batch_sizes, (False, True))}
    best = min(tried, key=tried.__getitem__)
    runs = {"ours": partial(our_epoch, model, groups, arguments.batch_size), "TRL": partial(trl_epoch, *best)}
    turns = [{name: run() for name, run in runs.items()} for _ in range(arguments.repeats)]
    medians = {name: median(turn[name] for turn in turns) for name in runs}
    result = {
        "model": arguments.model,
        "pairs": count_examples(groups),
        "seconds": turns,
        "trl_tried": [{"batch_size": size, "precomputed": flag, "seconds": s} for (size, flag), s in tried.items()],
        "ours_is_faster_by": medians["TRL"] / medians["ours"],
    }
    harness.write_result(arguments.out, harness.describe_machine(device, ["transformers", "peft", "trl"]) | result)
    print(f"{result['pairs']} pairs. TRL is best with {best[0]} a batch, {'' if best[1] else 'not '}precomputed")
    rows = [(name, seconds, seconds / medians["ours"]) for name, seconds in medians.items()]
    print(tabulate(rows, ["", "seconds", "times ours"]))


if __name__ == "__main__":
    main()
