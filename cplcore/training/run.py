"""A training run, set up from a user's data and settings: its checks, its record, its trainer, and then the loop."""

from collections.abc import Sequence, Set
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cplcore import legacy
from cplcore.corpus.corpus import Data
from cplcore.corpus.languages import name_or_code
from cplcore.defaults import as_flags
from cplcore.method import LOSSES, PairLogprobs, PairLoss
from cplcore.metrics.loading import MetricChoice, metric_name
from cplcore.model.lora import initialise_lora, inject_lora
from cplcore.model.model import Model
from cplcore.model.network import PackedPass
from cplcore.runtime.devices import dtype_name
from cplcore.runtime.errors import UserError, flag, log, out_of_memory_advice, require_extra
from cplcore.runtime.files import file_digest
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.run_folder import TRAINING_OUTPUTS, RunFolder, read_run_record
from cplcore.settings import EXECUTION_SETTINGS, PromptSettings, TrainAndTranslateSettings, TrainSettings
from cplcore.training.checkpoints import reference_logprobs
from cplcore.training.data import as_training_data, is_corpus
from cplcore.training.examples import count_examples
from cplcore.training.logs import wandb_record, wandb_run
from cplcore.training.loop import train_loop
from cplcore.training.parallel import DataParallel, Replicated, Sharded
from cplcore.training.plan import lora_spec, make_plan, needed_tokens, with_run_defaults
from cplcore.training.results import TrainedWeights
from cplcore.training.rollouts import Rollouts
from cplcore.training.schedule import Plan
from cplcore.training.trainer import Trainer, all_reduce_length
from cplcore.training.validation import TranslatedValidation, translated_validation, validate_step

# These may be moved or renamed between the parts of a run: it is their contents that are compared.
_COMPARED_BY_CONTENTS = {"model", "adapter", "termbase", "add_tokens"}
_INPUT_LABELS = {
    "identity": "--model (its config, weights, tokenizer or template)",
    "weights": "--model (its weights)",
    "valid_corpus": "--valid-corpus (or of the settings that translate and score it)",
    "rewarded_data": "--data (or of --max-new-tokens or --length-ratio)",
    "metric": "--metric (its model, termbase or settings)",
    "metric_code": "--metric (its code)",
}


@torch.inference_mode(False)  # under a caller's no_grad, the steps would change nothing
def run_training(
    model: Model,
    data: Sequence[Data],
    given: TrainAndTranslateSettings,
    folder: RunFolder,
    valid_data: Data | None = None,
    valid_corpus: Data | None = None,
    valid_metric: MetricChoice | None = None,
    custom_loss: PairLoss | None = None,
    reward: MetricChoice | None = None,
) -> list[dict[str, float]]:
    """Train, or resume the folder's run, and give the model the result. Return the metrics of the steps that ran."""
    if valid_corpus is not None and not valid_metric:
        valid_metric = (reward or given.metric) if given.is_online else "chrf"
    given = given.model_copy(update={"valid_metric": metric_name(valid_metric) if valid_metric else None})
    settings = with_run_defaults(given.part(TrainSettings), model)
    sources = list(map(as_training_data, data))
    held_out = None if valid_data is None else as_training_data(valid_data)
    _require_possible(settings, model.ranks, folder, custom_loss)

    with model.with_new_tokens(settings.add_tokens, settings.add_language):
        settings = _with_previous_defaults(settings, model, folder)
        translated = translated_validation(
            model, held_out if valid_corpus is None else valid_corpus, valid_metric, given
        )
        with stopwatch.loading():
            rollouts = Rollouts(model, sources, reward or given.metric, given) if settings.is_online else None
            plan = make_plan(model, sources, held_out, settings, rollouts)
        settings = settings.model_copy(update=plan.chosen_defaults | {"batch_size": plan.batch_size})
        run = _describe_run(model, plan, settings, translated, custom_loss, rollouts)
        _claim_folder(folder, run, model, plan)
        if finished := folder.on_main(finished_result):
            log.info("%s is already finished", folder.path)
            if finished.name == "model":
                model.replace_checkpoint(finished)
            else:
                model.use_adapter(finished)
            return []
        wrote_prompts = any(is_corpus(source, settings, model.prompting.languages) for source in sources)
        if chosen := plan.chosen_defaults | (model.chosen_window if wrote_prompts else {}):
            log.info("for this model and %d %s, chose %s", count_examples(plan.groups), settings.noun, as_flags(chosen))

        if rollouts:
            rollouts.try_metric(plan)
        kernels = model.check_kernels(not settings.lora_rank, settings.label_smoothing)
        folder.save_record(**run, **kernels.record(folder.previous), **wandb_record(settings.wandb, folder.previous))
        with wandb_run(settings.wandb, folder) as wandb, ExitStack() as cleanup:
            too_large = "the model does not fit; --dry-run --gpu-memory GB says which options would help"
            with out_of_memory_advice(too_large), stopwatch.loading():
                trainer = build_trainer(model, settings, custom_loss, needed_tokens(plan, settings))
                if rollouts:
                    rollouts.attach(trainer, plan)
                    cleanup.callback(rollouts.close)
            lower = (
                f"lower --micro-batch-tokens (now {trainer.token_budget}) or --max-length (now {settings.max_length})"
            )
            with out_of_memory_advice(f"{lower}, or add --activation-checkpointing"):
                if LOSSES[settings.loss].needs_reference:
                    trainer.reference = reference_logprobs(trainer, plan, model.sampled_key, folder.path)
                weights = TrainedWeights(model, trainer, sources, plan, wrote_prompts, folder.path)
                has_validation = plan.validation or translated
                validate = partial(validate_step, trainer, plan, translated, weights) if has_validation else None
                lines = train_loop(trainer, plan, folder.path, validate, weights.save_result, wandb, rollouts)
        if rollouts:  # decoding may have had to go without its graphs
            folder.save_record(run["settings"], **rollouts.generator.record())
        return lines


def build_trainer(
    model: Model, settings: TrainSettings, custom_loss: PairLoss | None = None, pass_tokens: int = 0
) -> Trainer:
    """Inject LoRA into the model's network, or for full fine-tuning build a sharded network in its place."""
    parallel: DataParallel
    if settings.lora_rank:
        network = model.training_network()
        if not model.adapter:
            inject_lora(network, lora_spec(model, settings))
            initialise_lora(network, settings.seed)
        packed_pass = PackedPass(network, settings.label_smoothing, settings.temperature)
        parallel = Replicated(packed_pass, model.ranks, all_reduce_length(model.ranks.size))
    else:
        checkpoint = model.open_weights()
        checkpoint.unload()
        network = checkpoint.network_class.empty(checkpoint.stored_config)
        network.kernels, network.compiled = model.kernels, bool(model.settings.compile)
        parallel = Sharded(PackedPass(network, settings.label_smoothing), model.ranks, model.dtype)
        checkpoint.load_into(network)
    network.activation_checkpointing = settings.activation_checkpointing
    return Trainer(parallel, model.dtype, settings, custom_loss, pass_tokens)


def _require_possible(settings: TrainSettings, ranks: Ranks, folder: RunFolder, custom_loss: PairLoss | None) -> None:
    if not folder.path and (settings.tensorboard or settings.wandb or settings.profile or not settings.lora_rank):
        raise UserError("wandb, tensorboard, profile and full fine-tuning write files: give `out`")
    if not (settings.lora_rank or ranks.cpu_group):
        raise UserError("full fine-tuning needs a process group: give the model ranks from join_ranks(sharded=True)")
    if settings.tensorboard:
        require_extra("--tensorboard", "tensorboard", "tensorboard")
    if settings.wandb:
        require_extra("--wandb", "wandb", "wandb")
    if custom_loss and not settings.on_pairs:
        raise UserError("a loss of your own goes with the objectives cpo and cpl")


# ---- The run's record, by which a folder is known to hold this very run ----


def finished_result(out: Path) -> Path | None:
    return next((out / name for name in ("adapter", "model") if (out / name).is_dir()), None)


def _previous_run(out: Path) -> dict[str, Any]:
    """Return the record of the folder's run, if it has saved any weights. Without those, nothing can be mixed up."""
    has_saved = finished_result(out) or (out / "best").is_dir() or any(out.glob("checkpoints/step-*"))
    return (read_run_record(out, "train") or {}) if has_saved else {}


def _with_previous_defaults(settings: TrainSettings, model: Model, folder: RunFolder) -> TrainSettings:
    """Let a resumed run keep the defaults that it began with, whatever would be chosen now."""
    if not (previous := folder.on_main(_previous_run)):
        return settings
    model.keep_window(previous["settings"])
    if "preset" in settings.model_fields_set:
        return settings
    batch_size = settings.batch_size or previous["settings"]["batch_size"]
    return settings.with_defaults({"lr": previous["settings"]["lr"]}).model_copy(update={"batch_size": batch_size})


def _describe_run(
    model: Model,
    plan: Plan,
    settings: TrainSettings,
    translated: TranslatedValidation | None,
    custom_loss: PairLoss | None,
    rollouts: Rollouts | None,
) -> dict[str, Any]:
    """Return what run.json is to say of this run. Refuse ranks that have read different inputs."""
    inputs = model.fingerprints | plan.fingerprints | (rollouts.fingerprints if rollouts else {})
    if settings.add_tokens:  # first, since the model's identity and the data's tokens follow from it
        inputs = {"add_tokens": file_digest(settings.add_tokens)} | inputs
    inputs |= {"identity": model.identity, "weights": model.open_weights().full_hash}
    if translated:
        inputs["valid_corpus"] = translated.fingerprint
    model.ranks.require_same(
        [("--model" if name in ("identity", "weights") else flag(name), value) for name, value in inputs.items()]
    )
    recorded = settings.model_dump(mode="json") | model.recorded_settings | {"dtype": dtype_name(model.dtype)}
    if custom_loss:
        recorded["loss"] = _describe_loss(custom_loss, model.ranks.device)
    counts = {"examples": count_examples(plan.groups), "dropped_too_long": plan.dropped, "steps": plan.steps}
    return {"settings": recorded, "inputs": inputs, "counts": counts}


def _describe_loss(loss: PairLoss, device: torch.device) -> str:
    """Describe a user's function by its name and its values on three fixed pairs, so no run resumes under another."""
    logprobs = torch.tensor([-7.0, -9.5, -31.0, -12.0], device=device, requires_grad=True)
    indices, beta = torch.tensor([[0, 2, 1], [1, 3, 2]], device=device), torch.full((3,), 0.1, device=device)
    lengths = torch.tensor([5.0, 8.0, 20.0, 6.0], device=device)[indices]
    values = loss(PairLogprobs(logprobs, indices, lengths, beta, -logprobs[indices[0]] / lengths[0], "torch"))
    name = getattr(loss, "__name__", type(loss).__name__)
    if not (isinstance(values, Tensor) and values.shape == beta.shape and values.requires_grad):
        raise UserError(f"the loss {name} must return a tensor with one value for each pair, and with its gradient")
    return f"{name} ({', '.join(f'{value:.4g}' for value in values.tolist())})"


def _claim_folder(folder: RunFolder, run: dict[str, Any], model: Model, plan: Plan) -> None:
    """Take the folder for this run, unless it holds another."""
    folder.claim(TRAINING_OUTPUTS)
    folder.previous = folder.on_main(_previous_run) or {}  # again, now that nothing else writes
    if folder.path and folder.previous:
        if Path((model.adapter or model.checkpoint).name) == finished_result(folder.path):
            raise UserError(f"the model already has the result of {folder.path}; to go on, choose another --out")
        languages = {name_or_code(code) for direction in plan.directions for code in direction.languages.values()}
        legacy.upgrade_training_record(folder, run, model, languages)
        earlier, code = folder.previous["inputs"], run["inputs"].get("metric_code")
        is_mended = code and earlier.get("metric_code") != code and not folder.on_main(finished_result)
        if is_mended:  # a reward that has raised an error must be mended before the run can go on
            earlier["metric_code"] = code
        require_same_run(folder, run)
        if is_mended:
            log.warning("the code of --metric has changed; the remaining steps use it as it is now")


def require_same_run(folder: RunFolder, run: dict[str, Any], may_differ: Set[str] = frozenset()) -> None:
    """Refuse a folder whose previous run had other inputs or settings, except for the settings that `may_differ`."""
    legacy.accept_reread_data(folder, run)
    advice = "repeat that command to resume it, or choose another --out"
    # A setting that was added after the run began has a default that does what was done then.
    fields = TrainSettings.model_fields | PromptSettings.model_fields
    then = {name: field.default for name, field in fields.items()} | folder.previous["settings"]
    for name, value in run["settings"].items():
        if name not in EXECUTION_SETTINGS | _COMPARED_BY_CONTENTS | may_differ and then.get(name) != value:
            raise UserError(f"{folder.path} holds a run with {flag(name)} {then.get(name)}, not {value}; {advice}")
    for name, value in run["inputs"].items():
        if folder.previous["inputs"].get(name, value) != value:
            label = _INPUT_LABELS.get(name, flag(name))
            raise UserError(f"{folder.path} holds a run with other contents of {label}; {advice}")
