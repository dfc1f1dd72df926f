"""What the metrics with a neural model share: finding its files, loading it, and batching."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from cplcore.model.hub import local_folder
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import digest
from cplcore.runtime.ledger import file_digest
from cplcore.runtime.opening import refuse_lfs_pointers

TOKENIZER_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "*.model", "vocab.*", "merges.txt"]
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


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
    return digest([file_digest(path) for path in files])[:12]


def length_batches(lengths: Sequence[int], device: torch.device) -> Iterator[list[int]]:
    """_Item numbers in batches of like length, longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    start = 0
    while start < len(order):
        size = max(1, _BATCH_TOKENS[device.type] // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def padded(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their attention mask, both [rows, longest]."""
    longest = max(map(len, rows))
    ids = torch.tensor([[*row, *[pad_id] * (longest - len(row))] for row in rows])
    mask = torch.arange(longest) < torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(device), mask.long().to(device)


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


@contextmanager
def fitting(model: str) -> Iterator[None]:
    with out_of_memory_advice(f"{model} does not fit; see --device, or name a smaller one with --metric-models"):
        yield
