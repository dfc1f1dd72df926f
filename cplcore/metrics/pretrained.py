"""What the metrics with a pretrained model share: finding and hashing its files, loading it once, and batching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from cplcore.corpus.corpus import Sentence
from cplcore.metrics import metric_model_key
from cplcore.metrics.base import RatioMetric, Statistics
from cplcore.model.hub import local_folder
from cplcore.prompts.vocabulary import is_whole_model
from cplcore.runtime.cache import make_room
from cplcore.runtime.devices import free_memory
from cplcore.runtime.errors import UserError, out_of_memory_advice, require_extra
from cplcore.runtime.files import digest, file_digest, file_stamp
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import refuse_lfs_pointers
from cplcore.settings import MetricSettings

TOKENIZER_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "*.model", "vocab.*", "merges.txt"]
_CONFIG_FILES = [*TOKENIZER_FILES, "*.json"]
_WEIGHT_FILES = "model*.safetensors", "pytorch_model*.bin"  # only the first that a repository has is downloaded
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_models_in_use = WeakValueDictionary[object, Any]()


def model_folder(model: str, patterns: list[str], needed: str, offline_step: str) -> Path:
    """Return the model's folder, which must have a file `needed`. `offline_step` says how to use a copy in DIR."""
    try:
        folder = local_folder(model, patterns)
        # With no network the hub returns whatever part of a model its cache holds.
        if not any(folder.glob(needed)):
            raise UserError(f"{model} has no {needed}")
        return folder
    except UserError as error:
        if Path(model).exists() or model.startswith((".", "/", "~")):
            raise
        cause = str(error).rstrip(".")
        if "hf auth login" not in cause:
            cause += ". If it is gated, accept its terms on its hub page and run `hf auth login`"
        download = f"run `hf download {model} --local-dir DIR` where that works"
        raise UserError(f"{cause}. Or {download}, and {offline_step}") from None


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def files_digest(*files: Path) -> str:
    """Hash every byte of the files: a sample would miss a tuned head, or a setting within a checkpoint."""
    with stopwatch.loading():
        return digest([file_digest(path) for path in files])[:12]


def shared_model(key: object, load: Callable[[], Any]) -> Any:
    """Return the model that another metric holds under `key`, or else `load()`. It is freed with its last holder.

    So COMET and d-COMET share one model, and so do the directions of a mix.
    """
    if (model := _models_in_use.get(key)) is None:
        model = _models_in_use[key] = load()
    return model


def naming_memory_errors(model: str) -> AbstractContextManager[None]:
    return out_of_memory_advice(f"{model} does not fit; see --device, or name a smaller one with --metric-models")


@contextmanager
def naming_load_errors(model: str, files: Iterable[Path] = ()) -> Iterator[None]:
    """Turn whatever a library raises on a damaged or foreign checkpoint into a one-line error.

    The library may not need all of `files`, so a Git LFS pointer among them is blamed only after a failure.
    """
    try:
        with naming_memory_errors(model):
            yield
    except UserError:
        raise
    except Exception as error:
        refuse_lfs_pointers(files)
        cause = next(iter(str(error).strip().splitlines()), "")
        raise UserError(f"cannot load {model}: {type(error).__name__}: {cause}") from None


def length_batches(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Yield batches of indices with similar lengths. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, _BATCH_TOKENS[device.type] // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def padded_batches(
    rows: Sequence[list[int]], pad_id: int, device: torch.device
) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
    """Yield each batch's indices into `rows`, and its token ids and attention mask, both [batch, longest]."""
    for batch in length_batches([len(row) for row in rows], device):
        longest = len(rows[batch[0]])
        ids = torch.tensor([rows[i] + [pad_id] * (longest - len(rows[i])) for i in batch])
        mask = torch.arange(longest) < torch.tensor([len(rows[i]) for i in batch])[:, None]
        yield batch, ids.to(device), mask.long().to(device)


class TransformerMetric(RatioMetric):
    """Reads its model's configs at once, and its weights at first use. A subclass computes the `rows`."""

    architecture = "AutoModel"  # the model's class in transformers
    signature_suffix = ""

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        require_extra(f"the metric {name}", "metrics", "transformers")
        self.name, self.device, self.model_name = name, ranks.device, settings.metric_settings(name)["model"]
        self.folder = self._fetch()
        # A sentence encoder keeps its pooling and further layers in subfolders.
        self._config_files = files_in(self.folder, [*_CONFIG_FILES, "?_*/*.json"])
        if Path(self.model_name).is_dir():  # nothing is downloaded, so the weights can be checked now
            refuse_lfs_pointers(self._weight_files)

    def _fetch(self, *patterns: str) -> Path:
        offline_step = f"add --metric-models {metric_model_key(self.name)}=DIR"
        return model_folder(self.model_name, [*_CONFIG_FILES, *patterns], "*.json", offline_step)

    @cached_property
    def _weight_files(self) -> list[Path]:
        for pattern in _WEIGHT_FILES:
            self.folder = self._fetch(pattern, f"?_*/{pattern}")
            if files := sorted(self.folder.glob(pattern)):
                return files + files_in(self.folder, [f"?_*/{pattern}"])
        raise UserError(f"{self.model_name} has no weights ({' or '.join(_WEIGHT_FILES)})")

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        files = f"weights:{files_digest(*self._weight_files)}|config:{files_digest(*self._config_files)}"
        return f"{self.name}|model:{self.model_name}|{files}{self.signature_suffix}"

    def load_tokenizer(self, folder: Path) -> Any:
        from transformers import AutoTokenizer

        files = files_in(folder, TOKENIZER_FILES)
        self._config_files += [path for path in files if path not in self._config_files]
        # Converting a SentencePiece model, or patching it as `legacy=False` does, needs a newer protobuf than COMET's.
        spm_files = [] if (folder / "tokenizer.json").is_file() else files_in(folder, ["*.model"])
        options = {"use_fast": False, "legacy": True} if spm_files else {}
        with naming_load_errors(f"the tokenizer of {self.model_name}", files):
            if damaged := [path for path in spm_files if not is_whole_model(path)]:  # transformers would return False
                raise ValueError(f"{damaged[0]} is cut off, or no SentencePiece model")
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)

    def load_model(self) -> Any:
        import transformers

        model_class = getattr(transformers, self.architecture)
        model, report = model_class.from_pretrained(self.folder, output_loading_info=True, trust_remote_code=False)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.model_name} is no model for {self.name}: it lacks the weight {missing[0]}")
        return model

    @cached_property
    def model(self) -> Any:
        def load_to_device() -> Any:
            with stopwatch.loading():
                make_room(2 * sum(path.stat().st_size for path in self._weight_files))  # they may be stored in 16 bits
                with naming_load_errors(self.model_name, self._config_files):
                    return self.load_model().to(self.device).float().eval()

        key = type(self), self.device, *map(file_stamp, self._weight_files + self._config_files)
        return shared_model(key, load_to_device)

    def release(self) -> None:
        if vars(self).pop("model", None) is not None:
            free_memory(self.device)

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[list[float]]:
        raise NotImplementedError

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        if not sentences:
            return self._table([])
        _ = self.model  # load it outside inference mode
        with torch.inference_mode(), naming_memory_errors(self.model_name):
            return self._table(self.rows(sentences, outputs))
