"""How long an output may be, and how many are decoded at once."""

from cplcore.prompts.settings import ConditionSettings
from cplcore.runtime.settings import Count, Factor, option


class DecodeSettings(ConditionSettings):
    """Decoding"""

    max_new_tokens: Count | None = option(None, "one length cap for all outputs, in place of --length-ratio", ge=1)
    length_ratio: Factor = option(3.0, "cap an output at this many tokens a source token, plus 32", gt=0)
    cache_gb: Factor | None = option(None, "memory for the key-value cache (default: 2 on a CPU, else what fits)", gt=0)


class BeamSettings(DecodeSettings):
    """Decoding"""

    beams: int = option(1, "beam search with this many beams; 1 is greedy", ge=1, le=2**8)
