"""An encoder-decoder's vocabulary files, as a tokenizer and the model's id for each piece."""

import json
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cplcore.model.encoder_decoder.tags import M2M_TAGS, MBART_TAGS
from cplcore.prompts.sentencepiece_model import read_sentencepiece
from cplcore.runtime.errors import UserError
from cplcore.runtime.text import optional_json_object, read_json_object, refuse_lfs_pointers

PIECE_FILES = "tokenizer.json", "spiece.model", "sentencepiece.bpe.model"
_FAIRSEQ_FIRST = "<s>", "<pad>", "</s>", "<unk>"  # in place of SentencePiece's first three


def _numbered(pieces: list[str], first: int = 0) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(pieces, first)}


def _with_unlisted(own: dict[str, int], path: Path, config: dict[str, Any], kind: str) -> dict[str, int]:
    """Beside a bare SentencePiece model, the ids are known only to the code of transformers' class."""
    if path.name == "spiece.model":
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(config.get("extra_ids", 100)))]
        return own | _numbered(sentinels, len(own))
    if kind == "M2M100":
        listed = read_json_object(path.with_name("vocab.json"))
        return listed | (_numbered(M2M_TAGS, len(listed)) if config.get("language_codes", "m2m100") == "m2m100" else {})
    added = {"MBart": [*MBART_TAGS[:25], "<mask>"], "MBart50": [*MBART_TAGS, "<mask>"]}.get(kind, [])
    return _numbered([*_FAIRSEQ_FIRST, *sorted(own, key=own.__getitem__)[3:], *added])


def read_pieces(folder: Path, config: dict[str, Any], kind: str) -> tuple[Tokenizer, dict[str, int]]:
    """`kind` is the start of the name of transformers' class."""
    path = next((folder / name for name in PIECE_FILES if (folder / name).is_file()), None)
    if path is None:
        raise UserError(f"{folder}: no {', '.join(PIECE_FILES[:-1])} or {PIECE_FILES[-1]}")
    refuse_lfs_pointers([path])
    try:
        if path.suffix == ".json":
            tokenizer = Tokenizer.from_file(str(path))
            return tokenizer, tokenizer.get_vocab()
        tokenizer = read_sentencepiece(path, {})
        numbers = _with_unlisted(tokenizer.get_vocab(), path, config, kind)
        listed = {token["content"]: int(number) for number, token in config.get("added_tokens_decoder", {}).items()}
        return tokenizer, optional_json_object(folder / "added_tokens.json") | listed | numbers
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
