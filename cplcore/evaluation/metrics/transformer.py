"""The base of metrics that run one model of transformers: found at once, loaded at first use, and released."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from cplcore.corpus.corpus import Sentence
from cplcore.evaluation.metrics import model_slot
from cplcore.evaluation.metrics.base import RatioMetric, Statistics
from cplcore.evaluation.metrics.pretrained import (
    TOKENIZER_FILES,
    files_digest,
    files_in,
    fitting,
    loading,
    model_folder,
)
from cplcore.evaluation.settings import MetricSettings
from cplcore.prompts.sentencepiece_model import is_whole_model
from cplcore.runtime.devices import free_memory
from cplcore.runtime.errors import UserError, require_extra
from cplcore.runtime.opening import refuse_lfs_pointers
from cplcore.runtime.ranks import Ranks

# In order of preference: a repository may hold both, and one download is enough.
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class TransformerMetric(RatioMetric):
    small_files = (*TOKENIZER_FILES, "*.json")
    settings = ""  # for the signature

    def __init__(self, name: str, settings: MetricSettings, ranks: Ranks) -> None:
        require_extra(f"the metric {name}", "metrics", "transformers")
        self.name, self.device, self.model_name = name, ranks.device, settings.metric_settings(name)["model"]
        self._offline_step = f"add --metric-models {model_slot(name)}=DIR"
        self.folder = model_folder(self.model_name, list(self.small_files), "*.json", self._offline_step)
        # A sentence encoder keeps its pooling and further layers in subfolders.
        self._setting_files = files_in(self.folder, [*self.small_files, "?_*/*.json"])
        if Path(self.model_name).is_dir():  # nothing is downloaded, so its weights can be looked at now
            refuse_lfs_pointers(self.weight_files)

    @cached_property
    def weight_files(self) -> list[Path]:
        for pattern in _WEIGHTS:
            self.folder = model_folder(
                self.model_name, [*self.small_files, pattern, f"?_*/{pattern}"], "*.json", self._offline_step
            )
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

    def read_weights(self, kind: Any) -> Any:
        model, report = kind.from_pretrained(self.folder, output_loading_info=True, trust_remote_code=False)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.model_name} is no model for {self.name}: it lacks the weight {missing[0]}")
        return model

    def load(self) -> Any:
        raise NotImplementedError

    def rows(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Sequence[Sequence[float]]:
        raise NotImplementedError

    @cached_property
    def model(self) -> Any:
        _ = self.weight_files  # downloads them
        with loading(self.model_name, self._setting_files):
            return self.load().to(self.device).float().eval()

    def release(self) -> None:
        if vars(self).pop("model", None) is not None:
            free_memory(self.device)

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        if not sentences:
            return self._table([])
        _ = self.model  # loaded outside inference mode
        with torch.inference_mode(), fitting(self.model_name):
            return self._table(self.rows(sentences, outputs))
