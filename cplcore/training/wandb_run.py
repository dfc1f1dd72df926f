"""A training run's twin in Weights & Biases. Its id is kept in run.json, so that a resumed run goes on with it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cplcore.runtime.errors import UserError
from cplcore.runtime.out_folder import OutFolder


def wandb_record(project: str | None, earlier: dict[str, Any]) -> dict[str, Any]:
    """For run.json. The id outlasts a part of the run that is not logged."""
    run_id = earlier.get("wandb_run") or (project and secrets.token_hex(6))
    return {"wandb_run": run_id} if run_id else {}


def _start(project: str, run_id: str, out: Path, settings: dict[str, Any]) -> Any:
    import wandb

    try:
        return wandb.init(
            project=project,
            id=run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or "/".join(out.resolve().parts[-2:]),
            dir=out,
            config=settings,
            reinit="create_new",  # a run of the caller's own stays as it is
            settings=wandb.Settings(console="off"),  # or it would take over the progress bar's stream
        )
    except (wandb.Error, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"--wandb: {cause} (with WANDB_MODE=offline, it needs no account or network)") from None


@contextmanager
def wandb_run(project: str | None, folder: OutFolder) -> Iterator[Any]:
    """On rank 0 the run, and elsewhere or without a project None. It goes by what `folder` has recorded."""
    started, exit_code = list[Any](), 1
    if project:
        run_id, settings = folder.recorded["wandb_run"], folder.recorded["settings"]
        folder.on_main(lambda out: started.append(_start(project, run_id, out, settings)))
    try:
        yield started[0] if started else None
        exit_code = 0
    finally:
        for run in started:
            run.finish(exit_code)
