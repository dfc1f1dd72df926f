"""Progress bars that also suit a log file."""

import os
import sys

from tqdm import tqdm


def refresh_seconds() -> float:
    return float(os.environ.get("TQDM_MININTERVAL") or (0.2 if sys.stderr.isatty() else 30))


def progress_bar(label: str, total: int, unit: str, done: int = 0, shown: bool = True) -> tqdm:
    return tqdm(
        None, label, total, unit=unit, initial=done, disable=not shown, mininterval=refresh_seconds(), miniters=1
    )
