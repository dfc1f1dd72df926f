"""`python -m cplcore.recipes.launcher RANKS MODULE ...` is torchrun without its own traceback."""

import logging
import signal
import sys

from cplcore.runtime.signals import die_with_recipe


def main(ranks: str, *arguments: str) -> int:
    die_with_recipe()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)  # the ranks say what went wrong
    try:
        run.main(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", *arguments])
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # which torchrun sends to the others
                print(f"error: rank {rank} was killed by {failure.signal_name()}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
