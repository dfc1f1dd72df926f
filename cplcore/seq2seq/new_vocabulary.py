"""Training a SentencePiece vocabulary, and writing it so that transformers reads it too."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceTrainer
from tokenizers.processors import TemplateProcessing

from cplcore.prompts.sentencepiece_model import read_sentencepiece
from cplcore.runtime.errors import UserError
from cplcore.runtime.files import write_json

PAD, END, UNKNOWN = range(3)
_NAMED = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "<sep>"}
_MOST_TEXTS = 2_000_000
_MOST_CHARACTERS = 8000  # of one text. The trainer skips those of more bytes than it is told


def _trained(texts: Sequence[str], tags: list[str], size: int) -> bytes:
    model, taken = io.BytesIO(), np.random.default_rng(0).permutation(len(texts))[:_MOST_TEXTS]
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(texts[number][:_MOST_CHARACTERS] for number in taken),
            max_sentence_length=4 * _MOST_CHARACTERS,
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",  # the usual NFKC could never write Chinese punctuation
            control_symbols=[_NAMED["sep_token"], *tags],
            pad_id=PAD,
            eos_id=END,
            unk_id=UNKNOWN,
            bos_id=-1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "required_chars" in str(error):
            raise UserError(f"--vocab-size {size} is too few for the corpus's characters and the 256 bytes") from None
        raise UserError(f"SentencePiece cannot learn from this corpus: {error}") from None
    return model.getvalue()


def write_vocabulary(folder: Path, texts: Sequence[str], tags: list[str], size: int) -> int:
    """Returns its size, which a small corpus leaves below `size`."""
    (folder / "spiece.model").write_bytes(_trained(texts, tags, size))
    tokenizer, end = read_sentencepiece(folder / "spiece.model", {}), _NAMED["eos_token"]
    tokenizer.post_processor = TemplateProcessing(f"$A {end}", special_tokens=[(end, END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    usage = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", usage | _NAMED | {"clean_up_tokenization_spaces": False})
    return tokenizer.get_vocab_size()
