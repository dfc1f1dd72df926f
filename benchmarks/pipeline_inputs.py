"""What the pipeline's benchmark reads: a random model, and random texts of the sizes of the paper's En-De run."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from benchmarks.models import write_random_model
from cplcore.runtime.files import json_line, write_json, write_lines

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROLS = ["<|im_start|>", "<|im_end|>"]
# Tokens of WMT22's En-De news under Qwen3's tokenizer: a reference's are log-normal, and a source has a share of them.
_LOG_MEAN, _LOG_DEVIATION, _SOURCE_SHARE = 3.76, 0.47, 0.59
_DOCUMENT_SENTENCES = 38


class Sizes(NamedTuple):
    """The defaults are the paper's, from its Tables 7 and 8. All but the pairs are sentences."""

    sft: int = 20_000
    preference: int = 5_628
    test: int = 5_967
    pairs: int = 16_506

    def times(self, share: float) -> "Sizes":
        return Sizes._make(max(2, round(size * share)) for size in self)


def words_of(shape: dict[str, Any]) -> list[str]:
    return [f"w{number}" for number in range(shape["vocab_size"] - len(_CONTROLS))]


def write_checkpoint(folder: Path, shape: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
    """Each word is one token, so that whatever the model writes has the same length when it is read again."""
    write_random_model(folder, shape, device=device, dtype=dtype)
    words = words_of(shape)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]+|\n"), "removed", invert=True)
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"chat_template": _TEMPLATE, "eos_token": _CONTROLS[1]})


def write_corpora(folder: Path, sizes: Sizes, words: list[str]) -> tuple[float, float]:
    """Returns the mean tokens of a source and of a reference."""
    chance, lengths = np.random.default_rng(0), []

    def text(count: int) -> str:
        return " ".join(words[number] for number in chance.integers(len(words), size=count))

    for name in ("sft", "preference", "test"):
        references = chance.lognormal(_LOG_MEAN, _LOG_DEVIATION, getattr(sizes, name))
        own = [(max(1, round(_SOURCE_SHARE * count)), max(1, round(count))) for count in references]
        rows = (
            {"doc": f"{name} {number // _DOCUMENT_SENTENCES}", "src": text(source), "ref": text(reference)}
            for number, (source, reference) in enumerate(own)
        )
        write_lines(folder / f"{name}.jsonl", map(json_line, rows))
        lengths += own
    source, reference = np.mean(lengths, 0).tolist()
    return source, reference
