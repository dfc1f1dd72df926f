"""An encoder-decoder's vocabulary files, as a tokenizer and the model's id for each piece."""

import json
import re
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from cplcore.corpus.languages import TAG_FORM
from cplcore.prompts.sentencepiece_model import read_sentencepiece
from cplcore.prompts.vocabulary import listed_tokens, named_tokens
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import read_json_object, refuse_lfs_pointers
from cplcore.seq2seq.tags import M2M_TAGS, MBART_TAGS, NLLB_TAGS

PIECE_FILES = "tokenizer.json", "spiece.model", "sentencepiece.bpe.model"
_FAIRSEQ_FIRST = "<s>", "<pad>", "</s>", "<unk>"  # in place of SentencePiece's first three
CONTROL_FORM = re.compile(r"</?s>|<(pad|unk|mask|sep|extra_id_\d+)>")
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


class Pieces(NamedTuple):
    tokenizer: Tokenizer
    numbers: dict[str, int]  # the model's
    added: dict[str, int]  # the words that only the files beside the vocabulary name
    regained_bytes: bool = False


def _numbered(pieces: list[str], first: int = 0) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(pieces, first)}


def _with_unlisted(
    own: dict[str, int], path: Path, config: dict[str, Any], kind: str, listed: Collection[str]
) -> dict[str, int]:
    """Beside a bare SentencePiece model, the ids are known only to the code of transformers' class."""
    if path.name == "spiece.model":
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(config.get("extra_ids", 100)))]
        return own | _numbered(sentinels, len(own))
    if kind == "M2M100":
        pieces = read_json_object(path.with_name("vocab.json"))
        return pieces | (_numbered(M2M_TAGS, len(pieces)) if config.get("language_codes", "m2m100") == "m2m100" else {})
    added = {"MBart": [*MBART_TAGS[:25], "<mask>"], "MBart50": [*MBART_TAGS, "<mask>"]}.get(kind, [])
    if kind == "Nllb" and not set(listed) & set(NLLB_TAGS):  # as transformers saved it before 4.34
        added = [*NLLB_TAGS, "<mask>"]
    return _numbered([*_FAIRSEQ_FIRST, *sorted(own, key=own.__getitem__)[3:], *added])


def _with_byte_fallback(tokenizer: Tokenizer) -> Tokenizer:
    """Transformers' conversion of mT5's file keeps its bytes, but as ordinary pieces."""
    spec = json.loads(tokenizer.to_str())
    model = spec["model"] | {"byte_fallback": True}
    if isinstance(model["vocab"], list):  # a score that never wins, so that `<0x41>` in a text stays text
        model["vocab"] = [[piece, -1e9 if piece in _BYTES else score] for piece, score in model["vocab"]]
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spec["decoder"]]}
    return Tokenizer.from_str(json.dumps(spec | {"model": model, "decoder": decoder}))


def _read(path: Path, config: dict[str, Any], kind: str) -> Pieces:
    tokens = listed_tokens(path.parent, config)
    listed = {token.content: number for number, token in tokens.items()}
    words = {
        piece: number
        for piece, number in listed.items()
        if not (TAG_FORM.fullmatch(piece) or CONTROL_FORM.fullmatch(piece) or piece in named_tokens(config).values())
    }
    if path.suffix == ".json":
        tokenizer = Tokenizer.from_file(str(path))
        own = tokenizer.get_vocab()
        if lost_bytes := own.keys() >= _BYTES and '"ByteFallback"' not in tokenizer.to_str():
            tokenizer = _with_byte_fallback(tokenizer)
        numbers = {piece: number for piece, number in listed.items() if not tokenizer.id_to_token(number)} | own
    else:
        is_unmarked = bool(words) and kind == "T5" and config.get("legacy") is False  # after an added token
        tokenizer, lost_bytes = read_sentencepiece(path, {"legacy": not is_unmarked}, is_unmarked), False
        numbers = listed | _with_unlisted(tokenizer.get_vocab(), path, config, kind, listed)
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    added = {piece: number for piece, number in words.items() if piece in numbers and piece not in present}
    # Not normalized, which would put a word mark before each.
    tokenizer.add_tokens([AddedToken(own, special=tokens[n].special, normalized=False) for own, n in added.items()])
    return Pieces(tokenizer, numbers, added, lost_bytes)


def read_pieces(folder: Path, config: dict[str, Any], kind: str) -> Pieces:
    """`kind` is the start of the name of transformers' class."""
    path = next((folder / name for name in PIECE_FILES if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder}: no {', '.join(PIECE_FILES[:-1])} or {PIECE_FILES[-1]}")
    refuse_lfs_pointers([path])
    try:
        return _read(path, config, kind)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise UserError(f"{path}: not a usable tokenizer: {error}") from None


def blind_to(controls: Collection[str], tokenizer: Tokenizer) -> Tokenizer:
    """With the same ids, but with secret names for the control tokens, so that `</s>` in a user's text stays text."""
    spec, secret = json.loads(tokenizer.to_str()), secrets.token_hex(8)

    def disguised(piece: str) -> str:
        return secret + piece if piece in controls else piece

    for token in spec["added_tokens"]:
        token["content"] = disguised(token["content"])
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[disguised(piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {disguised(piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = model.get("unk_token") and disguised(model["unk_token"])
    return Tokenizer.from_str(json.dumps(spec | {"post_processor": None, "truncation": None, "padding": None}))
