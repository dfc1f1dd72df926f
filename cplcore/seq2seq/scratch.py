"""`cpl init`: a translator to train from scratch. Its sizes and first weights are those of each paper's code."""

import io
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sentencepiece import SentencePieceTrainer
from tokenizers.processors import TemplateProcessing
from torch import nn

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import direction_names
from cplcore.model.adapter import AdapterMetadata
from cplcore.model.export import write_checkpoint
from cplcore.model.model import open_checkpoint
from cplcore.model.network import Projection
from cplcore.prompts.vocabulary import read_sentencepiece
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import write_json
from cplcore.runtime.ranks import Ranks
from cplcore.seq2seq.config import SIDES
from cplcore.seq2seq.layers import MEGA_INIT_STD
from cplcore.seq2seq.network import EncoderDecoder
from cplcore.seq2seq.vocabulary import new_tag
from cplcore.settings import Direction, ScratchSettings

_PAD_ID, _EOS_ID, _UNKNOWN_ID = range(3)
_NAMED_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "<sep>"}
_MAX_TEXTS = 2_000_000
_MAX_CHARACTERS = 8000  # of one text. The trainer skips a text of more bytes than `max_sentence_length`
_HEAD_SIZE = 64
_WINDOWS = 3, 7, 15, 31  # LightConv's, by layer. The last is repeated


def _train_sentencepiece(texts: Sequence[str], tags: list[str], size: int) -> bytes:
    model, sampled = io.BytesIO(), np.random.default_rng(0).permutation(len(texts))[:_MAX_TEXTS]
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(texts[index][:_MAX_CHARACTERS] for index in sampled),
            max_sentence_length=4 * _MAX_CHARACTERS,
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",  # the usual NFKC could never write Chinese punctuation
            control_symbols=[_NAMED_TOKENS["sep_token"], *tags],
            pad_id=_PAD_ID,
            eos_id=_EOS_ID,
            unk_id=_UNKNOWN_ID,
            bos_id=-1,
            minloglevel=2,
        )
    except RuntimeError as error:
        if "required_chars" in str(error):
            raise UserError(f"--vocab-size {size} is too few for the corpus's characters and the 256 bytes") from None
        raise UserError(f"SentencePiece cannot learn from this corpus: {error}") from None
    return model.getvalue()


def _write_vocabulary(folder: Path, texts: Sequence[str], tags: list[str], size: int) -> int:
    """Write a new vocabulary that transformers reads too. Return its size, which a small corpus leaves below `size`."""
    (folder / "spiece.model").write_bytes(_train_sentencepiece(texts, tags, size))
    tokenizer, eos = read_sentencepiece(folder / "spiece.model", {}), _NAMED_TOKENS["eos_token"]
    tokenizer.post_processor = TemplateProcessing(f"$A {eos}", special_tokens=[(eos, _EOS_ID)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    write_json(folder / "tokenizer_config.json", config | _NAMED_TOKENS | {"clean_up_tokenization_spaces": False})
    return tokenizer.get_vocab_size()


def new_config(settings: ScratchSettings, vocab_size: int) -> dict[str, Any]:
    """Return a config.json in the keys of transformers' Marian, which is the Transformer of Vaswani et al."""
    family, _, size = settings.architecture.partition("-")
    width = settings.width or (1024 if size == "big" else 512)
    config: dict[str, Any] = {
        "model_type": "marian" if family == "transformer" else f"cpl_{family}",
        "vocab_size": vocab_size,
        "d_model": width,
        "max_position_embeddings": settings.max_positions,
        "activation_function": "silu" if family == "mega" else "relu",
        "attention_dropout": 0.1 if size == "big" or family == "lightconv" else 0.0,
        "scale_embedding": True,
        "share_encoder_decoder_embeddings": False,
        "tie_word_embeddings": True,
        "is_encoder_decoder": True,
        "pad_token_id": _PAD_ID,
        "eos_token_id": _EOS_ID,
        "forced_eos_token_id": None,
        "decoder_start_token_id": _EOS_ID,
    }
    for side in SIDES:
        layers = settings.layers or (7 if (family, side) == ("lightconv", "encoder") else 6)
        config[f"{side}_layers"] = layers
        config[f"{side}_ffn_dim"] = width * (2 if family == "mega" else 4)
        config[f"{side}_attention_heads"] = 1 if family == "mega" else width // _HEAD_SIZE
        if family == "lightconv":
            config[f"{side}_kernel_sizes"] = [*_WINDOWS, *_WINDOWS[-1:] * layers][:layers]
    family_keys: dict[str, dict[str, Any]] = {
        "transformer": {"architectures": ["MarianMTModel"]},
        "mega": {"shared_dim": width // 4, "value_dim": 2 * width, "ema_dim": 16},
        "lightconv": {"convolution_dropout": 0.1, "convolution_input_dropout": 0.1},
    }
    return config | family_keys[family]


@torch.no_grad()
def _initialise_weights(network: EncoderDecoder) -> None:
    for table in network.parameters(recurse=False):
        table.normal_(0, network.config.hidden_size**-0.5)
    for module in network.modules():
        if isinstance(module, Projection):
            module.bias.zero_()
            for name, part in zip(module.parts, module.weight.split(list(module.parts.values())), strict=True):
                if network.config.mega:
                    part.normal_(0, MEGA_INIT_STD)
                else:  # queries, keys and values as if they were one matrix
                    nn.init.xavier_uniform_(part, 0.5**0.5 if name.endswith(("q_proj", "k_proj", "v_proj")) else 1)
        elif reset_parameters := getattr(module, "reset_parameters", None):
            reset_parameters()


def _language_tags(names: dict[Direction, str]) -> list[str]:
    """Return the tags for these named directions, and refuse two that the tags would not tell apart."""
    if not all(map(all, names)):
        raise UserError("some rows name no direction and others do; give every corpus its languages")
    tags = {direction: tuple(new_tag(str(language)) for language in direction) for direction in names}
    first_names: dict[tuple[str, ...], str] = {}
    for direction, name in names.items():
        if (other := first_names.setdefault(tags[direction], name)) != name:
            raise UserError(f"{other} and {name} would get the same language tags; make a model for each")
    return sorted({tag for pair in tags.values() for tag in pair})


def write_untrained(folder: Path, sentences: Sequence[Sentence], settings: ScratchSettings) -> dict[str, int]:
    """Write a new model, with language tags if it has several directions. Return its counts of pieces and weights."""
    names = direction_names(sentence.direction for sentence in sentences)
    is_multilingual = len(set(names.values())) > 1
    tags = _language_tags(names) if is_multilingual else []
    metadata = AdapterMetadata({} if is_multilingual else next(iter(names)).languages)
    texts = list(dict.fromkeys(text for sentence in sentences for text in (sentence.src, sentence.ref) if text))
    with TemporaryDirectory() as temporary, torch.random.fork_rng([]):
        vocab_size = _write_vocabulary(Path(temporary), texts, tags, settings.vocab_size)
        write_json(Path(temporary, "config.json"), new_config(settings, vocab_size))
        checkpoint = open_checkpoint(temporary)
        with out_of_memory_advice("the model does not fit in memory; lower --width, --layers or --vocab-size"):
            network = EncoderDecoder.empty(checkpoint.config).to_empty(device="cpu")
        torch.manual_seed(settings.seed)
        _initialise_weights(network)
        write_checkpoint(folder, network, checkpoint.tokenizer(False), torch.float32, Ranks("cpu"), metadata)
    return {"pieces": vocab_size, "parameters": sum(weight.numel() for weight in network.parameters())}
