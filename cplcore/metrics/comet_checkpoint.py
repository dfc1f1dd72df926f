"""Finding a COMET checkpoint, and loading it with unbabel-comet."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from cplcore.metrics import model_slot
from cplcore.metrics.pretrained import TOKENIZER_FILES, files_in, loading, model_folder
from cplcore.runtime.errors import UserError, missing_extra, require_extra
from cplcore.runtime.text import refuse_lfs_pointers

SETTINGS_FILE, _CHECKPOINT_FILE = "hparams.yaml", "checkpoints/model.ckpt"
REGRESSION = ("regression_metric", "referenceless_regression_metric")
_KINDS = (*REGRESSION, "unified_metric", "xcomet_metric", "ranking_metric")


@contextmanager
def quietly() -> Iterator[None]:
    """COMET sets up the root logger at import, and Lightning has advice for every checkpoint."""
    root, disabled = logging.getLogger(), logging.root.manager.disable
    handlers, level = root.handlers[:], root.level
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Lightning only warns of missing weights, and the model would score with random ones.
            warnings.filterwarnings("error", "Found keys that are in the model state dict but not in the checkpoint")
            yield
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
        root.setLevel(level)


class CometCheckpoint:
    """A hub name, a folder laid out like one, or a .ckpt file in such a folder. No weight is read until `load`."""

    def __init__(self, metric: str, name: str) -> None:
        require_extra(f"the metric {metric}", "comet", "comet", "pkg_resources", "yaml")
        import yaml

        self.metric, self.name = metric, name
        self._offline_step = f"add --metric-models {model_slot(metric)}=DIR"
        self._file = Path(name).absolute() if Path(name).is_file() else None
        place = str(self._file.parent.parent) if self._file else name
        folder = model_folder(place, [SETTINGS_FILE], SETTINGS_FILE, self._offline_step)
        refuse_lfs_pointers([self._file or folder / _CHECKPOINT_FILE, folder / SETTINGS_FILE])
        with loading(str(folder / SETTINGS_FILE)):
            settings = yaml.load((folder / SETTINGS_FILE).read_bytes(), yaml.BaseLoader)
            self.kind, self._encoder = settings["class_identifier"], settings["pretrained_model"]
        if self.kind not in _KINDS:
            raise UserError(f"{folder / SETTINGS_FILE}: unknown class_identifier {self.kind!r}")
        segments = settings.get("input_segments", ["mt", "src", "ref"])
        self.reads_source = "src" in segments
        self.reads_reference = "ref" in segments and self.kind != "referenceless_regression_metric"
        self.can_go_without_reference = self.reads_source and self.kind not in ("regression_metric", "ranking_metric")
        self.pools_by_average = self.kind in REGRESSION and settings.get("pool", "avg") == "avg"
        # The checkpoint holds neither the encoder's shape nor its tokenizer.
        step = f"set pretrained_model to DIR in {folder / SETTINGS_FILE}"
        encoder = model_folder(self._encoder, TOKENIZER_FILES, "config.json", step)
        self.setting_files = [folder / SETTINGS_FILE, *files_in(encoder, TOKENIZER_FILES)]

    @cached_property
    def file(self) -> Path:
        if self._file:
            return self._file
        folder = model_folder(self.name, [SETTINGS_FILE, _CHECKPOINT_FILE], _CHECKPOINT_FILE, self._offline_step)
        return folder / _CHECKPOINT_FILE

    def load(self) -> Any:
        with quietly():
            try:
                from comet import load_from_checkpoint
            except ImportError as error:
                raise missing_extra(f"the metric {self.metric}", "comet", str(error)) from None
            with loading(self.name, self.setting_files):
                # By default the checkpoint's own copy of the settings wins, which would undo the offline step above.
                return load_from_checkpoint(str(self.file), reload_hparams=Path(self._encoder).is_dir()).eval()
