"""Cross-Preference Learning. To read the source, start with `method.py`.

The names in `__all__`, the `cpl` command and the files that it writes are public. The modules inside may change.
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cplcore.api import (
        Translator,
        build_prompt,
        evaluate,
        export,
        join_ranks,
        read_corpus,
        sample,
        score,
        select,
        train,
        train_rounds,
        translate,
    )
    from cplcore.model.model import Model
    from cplcore.runtime.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "Model",
    "Translator",
    "UserError",
    "build_prompt",
    "evaluate",
    "export",
    "join_ranks",
    "read_corpus",
    "sample",
    "score",
    "select",
    "train",
    "train_rounds",
    "translate",
]

# By default an OpenMP thread spins for milliseconds while it waits, on the core that a thread of another job needs.
# The library reads this when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def __getattr__(name: str) -> Any:
    """Import on demand, so that `import cplcore` waits for no library, and only `Model` for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'cplcore' has no attribute {name!r}")
    if name == "Model":
        from cplcore.model.model import Model

        return Model
    from cplcore import api

    return getattr(api, name)
