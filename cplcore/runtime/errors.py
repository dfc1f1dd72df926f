"""How work ends early and how the user hears of it: errors that the user can mend, signals, and the log."""

import difflib
import logging
import shlex
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

log = logging.getLogger("cpl")
progress_log = log.getChild("progress")  # what `cpl run` shows of a stage, beside its bars


@contextmanager
def without_log() -> Iterator[None]:
    """Silence the log, as for a first look at a file that will be read again."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class UserError(Exception):
    """Bad input or a bad environment. The command line prints the message as one line, with no traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work at a point from which it resumes."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def on_signals(callback: Callable[[int], object] | None = None, also: Sequence[int] = ()) -> Iterator[list[int]]:
    """Defer SIGTERM and Ctrl-C: yield a list that collects them, so that the caller can stop when that is safe."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        if callback:
            callback(number)

    numbers = [signal.SIGTERM, signal.SIGINT, *(n for n in also if signal.getsignal(n) != signal.SIG_IGN)]
    if threading.current_thread() is not threading.main_thread():  # Python gives other threads no signals
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


# ---- Messages that say what to do ----

# For each of our options, the names that users know from transformers, TRL and PEFT.
_HF_OPTION_NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "batch_size": "per_device_train_batch_size train_batch_size gradient_accumulation_steps",
    "beams": "num_beams",
    "compile": "torch_compile",
    "data": "dataset dataset_name train_dataset train_file",
    "device": "device_map use_cpu no_cuda",
    "dtype": "torch_dtype bf16 fp16",
    "epochs": "num_train_epochs num_epochs",
    "label_smoothing": "label_smoothing_factor",
    "lora_rank": "r lora_r peft_config use_peft",
    "lora_targets": "target_modules lora_target_modules",
    "loss": "loss_type",
    "lr": "learning_rate",
    "max_length": "max_seq_length",
    "max_new_tokens": "max_completion_length max_target_length generation_max_length",
    "model": "model_name_or_path model_name pretrained_model_name_or_path",
    "nll": "cpo_alpha rpo_alpha",
    "out": "output_dir",
    "patience": "early_stopping_patience",
    "revision": "model_revision",
    "samples": "num_return_sequences num_generations",
    "save_every": "save_steps save_strategy",
    "schedule": "lr_scheduler_type",
    "src_lang": "source_lang",
    "target_margin": "simpo_gamma",
    "tensorboard": "report_to logging_dir",
    "tgt_lang": "target_lang forced_bos_token",
    "valid_data": "eval_dataset validation_file",
    "valid_every": "eval_steps eval_strategy evaluation_strategy",
    "valid_metric": "metric_for_best_model",
    "warmup": "warmup_ratio",
}
OUR_NAME_FOR = {theirs: ours for ours, names in _HF_OPTION_NAMES.items() for theirs in names.split()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def did_you_mean(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Return a hint to append to a message, or "" if no known name is close to `word`."""
    names = list(known)
    ours = OUR_NAME_FOR.get(word.replace("-", "_"))
    close = [ours] if ours in names else difflib.get_close_matches(word, names, n=1)
    return f" (did you mean {spell(close[0])!r}?)" if close else ""


def first_problem(error: ValidationError) -> str:
    """Put pydantic's report in a few words: the key at fault, and why."""
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"the key {key!r} is missing"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key!r}: {message}" if key else message


def missing_extra(needed_by: object, extra: str, cause: str) -> UserError:
    """Return an error that names the extra's packages. `pip install cpl[extra]` would get someone else's `cpl`."""
    listed = (line.partition(";") for found in metadata.distributions(name="cpl") for line in found.requires or ())
    packages = dict.fromkeys(package.strip() for package, _, marker in listed if f'extra == "{extra}"' in marker)
    from_clone = "-e", f"{Path(__file__).parents[2]}[{extra}]"  # where CPL runs without being installed
    command = shlex.join(["pip", "install", *(packages or from_clone)])
    return UserError(f"{needed_by} needs the extra `{extra}` ({cause}); run: {command}")


def require_extra(needed_by: object, extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise missing_extra(needed_by, extra, f"{module} is not installed")


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a `UserError` with the advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator raises a plain RuntimeError, so only the text tells.
        signs = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"out of memory: {advice}") from None
        raise
