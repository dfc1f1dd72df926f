"""What the metrics with a neural model share: finding its files, loading it at first use, and batching."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from cplcore.corpus.corpus import Sentence
from cplcore.metrics import model_slot
from cplcore.metrics.base import RatioMetric, Statistics
from cplcore.model.hub import local_folder
from cplcore.prompts.sentencepiece_model import is_whole_model
from cplcore.runtime.cache import make_room
from cplcore.runtime.devices import free_memory
from cplcore.runtime.errors import UserError, out_of_memory_advice, require_extra
from cplcore.runtime.files import digest, file_digest, file_stamp
from cplcore.runtime.progress import stopwatch
from cplcore.runtime.ranks import Ranks
from cplcore.runtime.text import refuse_lfs_pointers
from cplcore.settings import MetricSettings

TOKENIZER_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "*.model", "vocab.*", "merges.txt"]
_SMALL_FILES = [*TOKENIZER_FILES, "*.json"]
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# In order of preference: a repository may hold both, and one download is enough.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_loaded = WeakValueDictionary[object, Any]()  # so that the directions of a mix share one model


def model_folder(model: str, patterns: list[str], needed: str, offline_step: str) -> Path:
    """The folder of `model`, with a file that matches `needed`. `offline_step` says how to use a copy in DIR."""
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
    """Of every byte: a sample would miss a tuned head, or a setting within a checkpoint."""
    with stopwatch.loading():
        return digest([file_digest(path) for path in files])[:12]


def length_batches(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """Item numbers in batches of like length, longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    start = 0
    while start < len(order):
        size = max(1, _BATCH_TOKENS[device.type] // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def padded_batches(
    rows: Sequence[list[int]], pad_id: int, device: torch.device
) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
    """Each batch's row numbers, and its token ids and attention mask, both [batch, longest]."""
    for batch in length_batches([len(row) for row in rows], device):
        longest = len(rows[batch[0]])
        ids = torch.tensor([rows[n] + [pad_id] * (longest - len(rows[n])) for n in batch])
        mask = torch.arange(longest) < torch.tensor([len(rows[n]) for n in batch])[:, None]
        yield batch, ids.to(device), mask.long().to(device)


@contextmanager
def loading(model: str, files: Iterable[Path] = ()) -> Iterator[None]:
    """Other people's loaders fail on a damaged or foreign checkpoint with exceptions of every kind.

    They may do without some of `files`, so a Git LFS pointer among those is blamed only after a failure.
    """
    try:
        with fitting(model):
            yield
    except UserError:
        raise
    except Exception as error:
        refuse_lfs_pointers(files)
        cause = next(iter(str(error).strip().splitlines()), "")
        raise UserError(f"cannot load {model}: {type(error).__name__}: {cause}") from None


def fitting(model: str) -> AbstractContextManager[None]:
    return out_of_memory_advice(f"{model} does not fit; see --device, or name a smaller one with --metric-models")


class TransformerMetric(RatioMetric):
    """Runs one model of transformers."""

    architecture = "AutoModel"  # its class in transformers
    settings = ""  # for the signature

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        require_extra(f"the metric {name}", "metrics", "transformers")
        self.name, self.device, self.model_name = name, ranks.device, settings.metric_settings(name)["model"]
        self.folder = self._fetch()
        # A sentence encoder keeps its pooling and further layers in subfolders.
        self._setting_files = files_in(self.folder, [*_SMALL_FILES, "?_*/*.json"])
        if Path(self.model_name).is_dir():  # nothing is downloaded, so its weights can be looked at now
            refuse_lfs_pointers(self.weight_files)

    def _fetch(self, *patterns: str) -> Path:
        offline_step = f"add --metric-models {model_slot(self.name)}=DIR"
        return model_folder(self.model_name, [*_SMALL_FILES, *patterns], "*.json", offline_step)

    @cached_property
    def weight_files(self) -> list[Path]:
        for pattern in _WEIGHTS:
            self.folder = self._fetch(pattern, f"?_*/{pattern}")
            if files := sorted(self.folder.glob(pattern)):
                return files + files_in(self.folder, [f"?_*/{pattern}"])
        raise UserError(f"{self.model_name} has no weights ({' or '.join(_WEIGHTS)})")

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        files = f"weights:{files_digest(*self.weight_files)}|config:{files_digest(*self._setting_files)}"
        return f"{self.name}|model:{self.model_name}|{files}{self.settings}"

    def read_tokenizer(self, folder: Path) -> Any:
        from transformers import AutoTokenizer

        files = files_in(folder, TOKENIZER_FILES)
        self._setting_files += [path for path in files if path not in self._setting_files]
        # Converting a SentencePiece model, or patching it as `legacy=False` does, needs a newer protobuf than COMET's.
        pieces = [] if (folder / "tokenizer.json").is_file() else files_in(folder, ["*.model"])
        settings = {"use_fast": False, "legacy": True} if pieces else {}
        with loading(f"the tokenizer of {self.model_name}", files):
            if damaged := [path for path in pieces if not is_whole_model(path)]:  # transformers would return False
                raise ValueError(f"{damaged[0]} is cut off, or no SentencePiece model")
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)

    def load(self) -> Any:
        import transformers

        kind = getattr(transformers, self.architecture)
        model, report = kind.from_pretrained(self.folder, output_loading_info=True, trust_remote_code=False)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.model_name} is no model for {self.name}: it lacks the weight {missing[0]}")
        return model

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Sequence[Sequence[float]]:
        raise NotImplementedError

    @cached_property
    def model(self) -> Any:
        key = type(self), self.device, *map(file_stamp, self.weight_files + self._setting_files)
        if (model := _loaded.get(key)) is not None:
            return model
        with stopwatch.loading():
            make_room(2 * sum(path.stat().st_size for path in self.weight_files))  # they may be stored in 16 bits
            with loading(self.model_name, self._setting_files):
                return _loaded.setdefault(key, self.load().to(self.device).float().eval())

    def release(self) -> None:
        if vars(self).pop("model", None) is not None:
            free_memory(self.device)

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        if not sentences:
            return self._table([])
        _ = self.model  # loaded outside inference mode
        with torch.inference_mode(), fitting(self.model_name):
            return self._table(self.rows(sentences, outputs))
