"""On a CPU, a product with few rows spends up to half its time rearranging the weight. Decoding does that once."""

from collections.abc import Iterator
from contextlib import contextmanager

from cpl_kernels.layers import can_pack, pack_weight
from cplcore.decoding.sampler import Sampler
from cplcore.model.lora import projections
from cplcore.model.network import Network

_MOST_BYTES = 4 * 2**30  # the packed weights are a second copy
_LEAST_LANES = 3  # fewer gain nothing


@contextmanager
def weights_prepacked(model: Network, sampler: Sampler, lanes: int) -> Iterator[None]:
    """The weights must not change inside."""
    is_small = sum(weight.nbytes for weight in model.parameters()) <= _MOST_BYTES
    head, modules = sampler.head, [projection for projection, _ in projections(model)]
    try:
        if can_pack(head) and is_small and lanes >= _LEAST_LANES and not model.compiled:
            sampler.head = pack_weight(head)
            for projection in modules:
                projection.packed = pack_weight(projection.weight)
        yield
    finally:
        sampler.head = head
        for projection in modules:
            projection.packed = None
