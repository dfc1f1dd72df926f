"""A checkpoint's tokenizer files, read into one `tokenizers.Tokenizer` without transformers."""

import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from cplcore.runtime.errors import UserError
from cplcore.runtime.text import optional_json_object, refuse_lfs_pointers

# ---- Special and added tokens ----


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, with special_tokens_map.json filling in what it leaves out."""
    config = optional_json_object(folder / "tokenizer_config.json")
    given = {key: value for key, value in config.items() if value is not None}
    return optional_json_object(folder / "special_tokens_map.json") | given


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return bos_token, eos_token and the like, which files give as strings or as objects."""
    named = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _special_names(config: dict[str, Any]) -> list[str]:
    extra = config.get("extra_special_tokens")  # as a list, transformers 5's name for the additional ones
    listed = [*(config.get("additional_special_tokens") or ()), *(extra if isinstance(extra, list) else ())]
    return [*named_tokens(config).values(), *map(_content, listed)]


def listed_tokens(folder: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    """Return the tokens that tokenizer_config.json or added_tokens.json adds, in the order of their ids."""
    ids, specials = optional_json_object(folder / "added_tokens.json"), _special_names(config)
    listed = {token_id: {"content": name, "special": name in specials} for name, token_id in ids.items()}
    listed |= {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    flags = "lstrip", "rstrip", "normalized", "special"
    return {
        token_id: AddedToken(token["content"], **{key: token.get(key, False) for key in flags})
        for token_id, token in sorted(listed.items())
    }


def _add_listed_tokens(tokenizer: Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token_id, token in listed_tokens(folder, config).items():
        if token.content not in present:
            tokenizer.add_tokens([token])
            present.add(token.content)
            if tokenizer.token_to_id(token.content) != token_id:
                raise ValueError(f"the added token {token.content!r} cannot have its id {token_id}")


# ---- SentencePiece models ----
#
# Their few fields are read directly, because sentencepiece's schema needs a newer protobuf than COMET allows.

WORD_MARK = "▁"
NEVER_CHOSEN = -1e9  # a unigram score that never wins
# Field numbers and values from sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BYTE_FALLBACK = 3, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


class _Piece(NamedTuple):
    text: str
    score: float
    type: int


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number and value of each field of a protocol buffer: an int for a varint, and bytes for the rest."""
    stream = io.BytesIO(message)

    def varint() -> int:
        value = shift = 0
        while (byte := stream.read(1)[0]) & 0x80:
            value, shift = value | (byte & 0x7F) << shift, shift + 7
        return value | byte << shift

    while stream.tell() < len(message):
        field, wire_type = divmod(varint(), 8)
        yield field, varint() if wire_type == 0 else stream.read({1: 8, 5: 4}.get(wire_type) or varint())


def _parse_piece(message: bytes) -> _Piece:
    piece = dict(_protobuf_fields(message))
    (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
    return _Piece(piece[_TEXT].decode(), score, piece.get(_TYPE, _NORMAL))


def with_more_pieces(model: bytes, pieces: Iterable[str], score: float) -> bytes:
    """Return a SentencePiece model with more pieces. In a protocol buffer, a list's entries may follow at the end."""

    def field(number: int, contents: bytes) -> bytes:
        sevens = [len(contents) >> shift & 0x7F for shift in range(0, len(contents).bit_length(), 7)]
        return bytes([number << 3 | 2, *(seven | 0x80 for seven in sevens[:-1]), sevens[-1]]) + contents

    scored = struct.pack("<Bf", _SCORE << 3 | 5, score)
    return model + b"".join(field(_PIECE, field(_TEXT, piece.encode()) + scored) for piece in pieces)


def _tokenizer_model(pieces: list[_Piece], trainer: dict[int, Any], unknown_id: int) -> Any:
    model_type, byte_fallback = trainer.get(_MODEL_TYPE, _UNIGRAM), bool(trainer.get(_BYTE_FALLBACK))
    if model_type == _UNIGRAM:
        # Unigram would find `</s>` in a user's text, so such pieces get a score that never wins.
        scored = [(piece.text, piece.score if piece.type == _NORMAL else NEVER_CHOSEN) for piece in pieces]
        return models.Unigram(scored, unknown_id, byte_fallback)
    if model_type != _BPE:
        raise ValueError("only BPE and unigram models are supported")
    # SentencePiece joins the two neighbours that make the piece of highest score.
    scores = {piece.text: piece.score for piece in pieces if piece.type == _NORMAL}
    halves = (
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: (-scores[text], -len(text)))
        for cut in range(len(text) - 1, 0, -1)
    )
    merges = [(left, right) for left, right in halves if left in scores and right in scores]
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    return models.BPE(ids, merges, unk_token=pieces[unknown_id].text, fuse_unk=True, byte_fallback=byte_fallback)


def is_whole_model(path: Path) -> bool:
    """Tell whether a SentencePiece model is complete. One cut off between two pieces loads, but has no normalizer."""
    try:
        SentencePieceProcessor(model_file=str(path))
    except (RuntimeError, OSError):
        return False
    return any(field == _NORMALIZER for field, _ in _protobuf_fields(path.read_bytes()))


def read_sentencepiece(path: Path, config: dict[str, Any], keeps_first_space: bool = False) -> Tokenizer:
    """Convert a SentencePiece model. `keeps_first_space` is for text after an added token, which gets no word mark."""
    if not is_whole_model(path):
        raise ValueError("it is cut off, or no SentencePiece model")
    unknown_id = SentencePieceProcessor(model_file=str(path)).unk_id()
    fields = list(_protobuf_fields(path.read_bytes()))
    pieces = [_parse_piece(value) for field, value in fields if field == _PIECE]
    trainer, normalizer = (dict(_protobuf_fields(dict(fields).get(field, b""))) for field in (_TRAINER, _NORMALIZER))
    tokenizer = Tokenizer(_tokenizer_model(pieces, trainer, unknown_id))

    steps: list[Any] = [normalizers.Precompiled(normalizer[_CHARACTER_MAP])] if normalizer.get(_CHARACTER_MAP) else []
    if normalizer.get(_SQUEEZE_SPACES, True):
        extra_spaces = r" +\z| +(?= )" if keeps_first_space else r"\A +| +\z| +(?= )"
        steps.append(normalizers.Replace(Regex(extra_spaces), ""))
    has_prefix = bool(config.get("add_prefix_space", normalizer.get(_DUMMY_PREFIX, True)))
    if config.get("legacy", True):  # as in transformers, a space then also follows each control token
        if has_prefix:
            steps.append(normalizers.Prepend(WORD_MARK))
        steps.append(normalizers.Replace(" ", WORD_MARK))
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(WORD_MARK, "first" if has_prefix else "never", split=False)
    tokenizer.normalizer = normalizers.Sequence(steps)
    strip_prefix = decoders.Strip(" ", int(has_prefix))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(WORD_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), strip_prefix]
    )
    added = (piece for piece in pieces if piece.type in (_UNKNOWN, _CONTROL, _USER_DEFINED))
    tokenizer.add_tokens([AddedToken(p.text, normalized=False, special=p.type != _USER_DEFINED) for p in added])
    return tokenizer


# ---- The other formats, and the choice among them ----

# How Qwen splits text before BPE. vocab.json and merges.txt do not record it.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _read_json(path: Path, _config: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read_merges(path: Path, config: dict[str, Any]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(path.with_name("vocab.json")), str(path)))
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if class_name not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
        raise ValueError(f"the tokenizer_class {class_name} does not say how to split words; add tokenizer.json")
    to_bytes = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")), use_regex=class_name == "GPT2Tokenizer")
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    if class_name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer


_READERS = {"tokenizer.json": _read_json, "merges.txt": _read_merges, "tokenizer.model": read_sentencepiece}
VOCABULARY_FILES = (*_READERS, "vocab.json")


def load_vocabulary(folder: Path, config: dict[str, Any]) -> Tokenizer:
    name = next((name for name in _READERS if (folder / name).is_file()), None)
    if name is None:
        raise UserError(f"{folder}: no tokenizer.json, vocab.json with merges.txt, or tokenizer.model")
    refuse_lfs_pointers([folder / name, folder / "vocab.json"] if name == "merges.txt" else [folder / name])
    try:
        tokenizer = _READERS[name](folder / name, config)
        specials = _special_names(config)
        if name != "tokenizer.json":
            _add_listed_tokens(tokenizer, folder, config)
            if config.get("add_bos_token", name == "tokenizer.model"):
                bos = named_tokens(config).get("bos_token", "<s>")
                bos_id = tokenizer.token_to_id(bos)
                tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, bos_id)])
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([t for t in specials if t not in added and tokenizer.token_to_id(t) is not None])
    except Exception as error:  # the library raises no narrower type
        raise UserError(f"{folder / name}: not a usable tokenizer: {error}") from None
    return tokenizer
