"""What a new, untrained translator is like."""

from typing import Literal

from cplcore.runtime.settings import Settings, option


class ScratchSettings(Settings):
    """The model"""

    architecture: Literal["transformer-base", "transformer-big", "mega", "lightconv-base", "lightconv-big"] = option(
        "transformer-base", "what to build"
    )
    vocab_size: int = option(20_000, "SentencePiece pieces for both languages, at most", ge=300, le=2**20)
    seed: int = option(0, "seeds the weights; the vocabulary follows from the corpus alone", ge=0, lt=2**63)
    layers: int | None = option(None, "on each side (default: the architecture's)", ge=1, le=256)
    width: int | None = option(None, "a multiple of 64, which the inner sizes follow", ge=64, le=2**13, multiple_of=64)
    max_positions: int = option(1024, "the most tokens of a source, and of a translation", ge=16, le=2**16)
