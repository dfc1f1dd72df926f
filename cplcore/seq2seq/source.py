"""An encoder-decoder's files, and telling them from a decoder's."""

from functools import partial
from pathlib import Path

from cplcore.seq2seq.config import EncoderDecoderConfig
from cplcore.seq2seq.prompter import TwoSidedPrompter
from cplcore.seq2seq.tokenizer import TwoSidedTokenizer
from cplcore.seq2seq.weights import PICKLED_FILE, EncoderDecoderWeights
from cplcore.model.families import ENCODER_DECODERS
from cplcore.model.source import ModelSource, small_files
from cplcore.model.weights import WHOLE_FILE
from cplcore.prompts.chat_files import ChatFiles
from cplcore.prompts.settings import PromptSettings
from cplcore.runtime.errors import UserError
from cplcore.runtime.keeping import reused
from cplcore.runtime.text import optional_json_object


class EncoderDecoderSource(ModelSource):
    def _read_config(self) -> EncoderDecoderConfig:
        return EncoderDecoderConfig.read(self.folder)

    def _read_tokenizer(self, use_template: bool, adapters: ChatFiles) -> TwoSidedTokenizer:
        return reused("tokenizer", self.version, partial(TwoSidedTokenizer, self.folder, self.config))

    def prompter(self, settings: PromptSettings, tokenizer: TwoSidedTokenizer) -> TwoSidedPrompter:
        return TwoSidedPrompter(settings, tokenizer)

    def _open_weights(self) -> EncoderDecoderWeights:
        if not (Path(self.name).is_dir() or self._hub_gives(WHOLE_FILE) or self._hub_gives(PICKLED_FILE)):
            raise UserError(f"{self.name}: the hub gave no weights. It is out of reach, or refuses your token")
        return EncoderDecoderWeights(self.folder, self.config)


def open_source(name: str, revision: str | None = None) -> ModelSource:
    """Of either kind."""
    folder = small_files(name, revision)
    family = str(optional_json_object(folder / "config.json").get("model_type"))
    return (EncoderDecoderSource if family in ENCODER_DECODERS else ModelSource)(name, revision, folder)
