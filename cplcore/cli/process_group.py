"""Meeting the other processes that torchrun started, over NCCL or gloo."""

import ipaddress
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from cplcore.runtime.errors import UserError
from cplcore.runtime.ranks import Ranks

# How long a collective on tensors waits for a rank that has stopped answering.
STEP_TIMEOUT = timedelta(minutes=10)
# Ranks meet over gloo between stages of work, where one may be hours behind. A dead peer fails there at once.
MEETING_TIMEOUT = timedelta(days=1)
_JOININGS = count()  # torchrun's store outlives a group, and keeps its addresses


def _gloo_listens_on_loopback() -> bool:
    """Unless told an interface, gloo takes the host name's address, or the loopback one if the name has none."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return False
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return True
    return ipaddress.ip_address(address).is_loopback


def _require_reachable_nodes(store: dist.Store, rank: int, size: int) -> None:
    """Asked through the store, because gloo itself would fail to connect, or hang, without naming the cause."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == size:
        return
    store.set(f"node/{rank}", json.dumps([socket.gethostname(), _gloo_listens_on_loopback()]))
    nodes = dict(json.loads(store.get(f"node/{other}")) for other in range(size))
    if len(nodes) > 1 and (hidden := [name for name, on_loopback in nodes.items() if on_loopback]):
        raise UserError(
            f"other nodes cannot reach {', '.join(hidden)}: the host name leads to a loopback address there, or to "
            "none. Set GLOO_SOCKET_IFNAME on each node to the interface between them, such as eth0 (see `ip link`)"
        )


@contextmanager
def process_group(alone: Ranks, launched: bool) -> Iterator[Ranks]:
    backend = "nccl" if alone.device.type == "cuda" else "gloo"
    store, rank, size = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT)) if launched else (dist.HashStore(), 0, 1)
    store = dist.PrefixStore(f"cpl/{next(_JOININGS)}", store)
    _require_reachable_nodes(store, rank, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
    ranks = Ranks(alone.device_choice, rank, size, dist.new_group(backend="gloo", timeout=MEETING_TIMEOUT))
    ended_well = False
    try:
        yield ranks
        ranks.gather(None)
        ended_well = True
    finally:
        ranks.meetings = None
        if ended_well or size == 1:  # after an error, the shutdown would wait for ranks that may never come
            dist.destroy_process_group()
