"""Ranks as threads of this process, for tests of what they exchange. Real ones take seconds to start."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from cplcore.runtime.ranks import Ranks


def on_ranks(size, work):
    """Return what `work(ranks)` returned or raised on each rank."""
    barrier, sent = Barrier(size, timeout=60), [b""] * size

    class Threaded(Ranks):
        def gather(self, value):
            sent[self.rank] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, sent))
            barrier.wait()
            return values

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, Threaded("cpu", rank, size)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]
