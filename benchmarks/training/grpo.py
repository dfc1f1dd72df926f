"""How fast is GRPO? Time a whole step on `ctx` prompts, from sampling to the update, beside TRL's GRPOTrainer.

    python -m benchmarks.training.grpo

No output may end early, so both sides do the same work, and TRL has no padding among its outputs. All are as long as
the mean reference. The reward is chrF for CPL, and a sum of token ids for TRL.
"""

import json
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

from tabulate import tabulate

import cplcore
from benchmarks.support import harness, models, steps, workload
from benchmarks.support.trl_trainers import run_grpo
from cplcore.runtime.ranks import Ranks
from cplcore.settings import TrainAndTranslateSettings
from cplcore.training.plan import with_run_defaults
from cplcore.training.rollouts import Rollouts
from cplcore.training.run import build_trainer
from cplcore.training.schedule import Plan

_COMMON_WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "with"]  # one token each, in any model
_PARTS = "sample_seconds", "score_seconds", "train_seconds"


def measure(
    model: cplcore.Model, data: Any, sentences: int, kl: float, sizes: list[int], repeats: int
) -> dict[str, Any]:
    corpus, device = model.read_corpus(data), model.ranks.device
    length = round(fmean(map(len, model.tokenizer.encode_answers([sentence.ref or "" for sentence in corpus]))))
    options = {"objective": "grpo", "condition": "ctx", "batch_size": sentences, "max_new_tokens": length, "kl": kl}
    given = TrainAndTranslateSettings.checked(options)
    settings, rollouts = with_run_defaults(given, model), Rollouts(model, [corpus], "chrf", given)
    groups, _ = rollouts.read(corpus)
    mean_length = fmean(len(group.completions[0].prompt) for group in groups)
    groups = sorted(groups, key=lambda group: abs(len(group.completions[0].prompt) - mean_length))[:sentences]
    model.check_kernels()
    trainer = build_trainer(model, settings)
    rollouts.attach(trainer, Plan(groups, [], sentences, 1, 0.0))
    rollouts.engine.stop_ids = ()

    def our_step() -> dict[str, float]:
        sampled, line = rollouts(groups, 1)
        update = harness.seconds(lambda: trainer.finish(trainer.launch(trainer.prepare(sampled), lr=0.0)), device)
        return {name: (line | {"train_seconds": update})[name] for name in _PARTS}

    prompts, step_size = [group.completions[0].prompt for group in groups], sentences * settings.samples
    raw_config = json.loads((model.checkpoint.folder / "config.json").read_text())

    def trl_step(batch_size: int) -> float:
        peer: Any = steps.as_peft(trainer.network, raw_config)  # type: ignore[arg-type]
        forced = {"max_completion_length": length, "generation_kwargs": {"min_new_tokens": length}}
        same = {"num_generations": settings.samples, "beta": kl, "use_bias_correction_kl": False}
        return run_grpo(peer, prompts, None, lambda _, ids: sum(ids), batch_size, step_size, **forced | same).seconds

    our_step()  # the warm-up, in which a GPU captures its graphs
    result: dict[str, Any] = {"prompt_tokens": list(map(len, prompts)), "output_tokens": length, "kl": kl, "ours": []}
    if has_trl := bool(find_spec("trl")):
        result["trl"] = harness.search_batch_size(trl_step, sizes) | {"seconds": []}
    for _ in range(repeats):
        result["ours"].append(our_step())
        if has_trl:
            result["trl"]["seconds"].append(trl_step(result["trl"]["batch_size"]))
    if has_trl:
        ours = median(sum(parts.values()) for parts in result["ours"])
        result["ours_is_faster_by"] = median(result["trl"]["seconds"]) / ours
    return result


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/grpo.json")
    models.add_argument(parser)
    add = parser.add_argument
    add("--data", type=Path, help="an English-German corpus with documents (default: random words of WMT22's lengths)")
    add("--batch-size", type=int, default=2, help="sentences, each with 8 samples (%(default)s)")
    add("--kl", type=float, default=TrainAndTranslateSettings.model_fields["kl"].default)
    add("--peer-batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="to try, in samples a pass")
    add("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        name, words = arguments.model, _COMMON_WORDS
        if name in models.SHAPES:
            name, words = folder, models.write_word_model(Path(folder), models.SHAPES[name], device)
        model = cplcore.Model(name, ranks=Ranks(device.type), src_lang="en", tgt_lang="de")
        data = arguments.data or workload.random_corpus(words, 4 * workload.DOCUMENT_SENTENCES)
        measured = partial(measure, model, data, arguments.batch_size, arguments.kl)
        result = {"model": arguments.model} | measured(arguments.peer_batch_sizes, arguments.repeats)
    harness.write_result(arguments.out, harness.describe_machine(device, ["transformers", "peft", "trl"]) | result)
    parts = [median(run[name] for run in result["ours"]) for name in _PARTS]
    rows = [["CPL", median(sum(run.values()) for run in result["ours"]), *parts]]
    if "trl" in result:
        rows.append([f"TRL, {result['trl']['batch_size']} samples a pass", median(result["trl"]["seconds"])])
    else:
        print("TRL is not installed, so it is left out; see `make peers`")
    print(tabulate(rows, ["", "seconds", "sampling", "scoring", "training"], floatfmt=".3g"))


if __name__ == "__main__":
    main()
