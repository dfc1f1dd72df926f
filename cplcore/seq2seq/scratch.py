"""A translator to train from scratch: its sizes, its vocabulary and its first weights, as in each paper's code."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.directions import direction_names
from cplcore.model.export import write_checkpoint
from cplcore.model.metadata import AdapterMetadata
from cplcore.model.model import open_checkpoint
from cplcore.model.network import Projection
from cplcore.runtime.errors import UserError, out_of_memory_advice
from cplcore.runtime.files import write_json
from cplcore.runtime.ranks import Ranks
from cplcore.seq2seq.mega import MEGA_DEVIATION
from cplcore.seq2seq.network import EncoderDecoder
from cplcore.seq2seq.new_vocabulary import END, PAD, write_vocabulary
from cplcore.seq2seq.tags import new_tag
from cplcore.settings import ScratchSettings

_HEAD_SIZE = 64
_WINDOWS = 3, 7, 15, 31  # LightConv's, by layer. The last is repeated


def new_config(settings: ScratchSettings, vocab_size: int) -> dict[str, Any]:
    """In the keys of transformers' Marian, which is the Transformer of Vaswani et al."""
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
        "pad_token_id": PAD,
        "eos_token_id": END,
        "forced_eos_token_id": None,
        "decoder_start_token_id": END,
    }
    for side in ("encoder", "decoder"):
        layers = settings.layers or (7 if (family, side) == ("lightconv", "encoder") else 6)
        config[f"{side}_layers"] = layers
        config[f"{side}_ffn_dim"] = width * (2 if family == "mega" else 4)
        config[f"{side}_attention_heads"] = 1 if family == "mega" else width // _HEAD_SIZE
        if family == "lightconv":
            config[f"{side}_kernel_sizes"] = [*_WINDOWS, *_WINDOWS[-1:] * layers][:layers]
    own: dict[str, dict[str, Any]] = {
        "transformer": {"architectures": ["MarianMTModel"]},
        "mega": {"shared_dim": width // 4, "value_dim": 2 * width, "ema_dim": 16},
        "lightconv": {"convolution_dropout": 0.1, "convolution_input_dropout": 0.1},
    }
    return config | own[family]


@torch.no_grad()
def _draw_weights(model: EncoderDecoder) -> None:
    for table in model.parameters(recurse=False):
        table.normal_(0, model.config.hidden_size**-0.5)
    for module in model.modules():
        if isinstance(module, Projection):
            module.bias.zero_()
            for name, part in zip(module.parts, module.weight.split(list(module.parts.values())), strict=True):
                if model.config.mega:
                    part.normal_(0, MEGA_DEVIATION)
                else:  # queries, keys and values as if they were one matrix
                    nn.init.xavier_uniform_(part, 0.5**0.5 if name.endswith(("q_proj", "k_proj", "v_proj")) else 1)
        elif isinstance(module, nn.LayerNorm):
            module.reset_parameters()
        elif initialise := getattr(module, "initialise", None):
            initialise()


def write_untrained(folder: Path, sentences: Sequence[Sentence], settings: ScratchSettings) -> dict[str, int]:
    """Only a model for several directions gets language tags. Returns its counts of pieces and parameters."""
    names = direction_names(sentence.direction for sentence in sentences)
    is_mix = len(set(names.values())) > 1
    if is_mix and not all(map(all, names)):
        raise UserError("some rows name no direction and others do; give every corpus its languages")
    tags = sorted({new_tag(str(language)) for direction in names for language in direction}) if is_mix else []
    told_as: dict[tuple[str, ...], str] = {}
    for direction, name in names.items() if is_mix else ():
        if (other := told_as.setdefault(tuple(new_tag(str(language)) for language in direction), name)) != name:
            raise UserError(f"{other} and {name} would get the same language tags; make a model for each")
    texts = list(dict.fromkeys(text for sentence in sentences for text in (sentence.src, sentence.ref) if text))
    with TemporaryDirectory() as small_files, torch.random.fork_rng([]):
        pieces = write_vocabulary(Path(small_files), texts, tags, settings.vocab_size)
        write_json(Path(small_files, "config.json"), new_config(settings, pieces))
        source = open_checkpoint(small_files)
        with out_of_memory_advice("the model does not fit in memory; lower --width, --layers or --vocab-size"):
            model = EncoderDecoder.empty(source.config).to_empty(device="cpu")
        torch.manual_seed(settings.seed)
        _draw_weights(model)
        write_checkpoint(folder, model, source.tokenizer(False), torch.float32, Ranks("cpu"))
    AdapterMetadata({} if is_mix else next(iter(names)).languages).write(folder)
    return {"pieces": pieces, "parameters": sum(weight.numel() for weight in model.parameters())}
