"""What runs Triton's kernels where there is no GPU: its interpreter, or a simulator of the compiled PTX.

`SIMULATED_SM=80` (or 90) chooses the simulator, whose folder is `PTXSIM`. It is not part of this project.
"""

import dataclasses
import importlib.util
import os
import sys

import pytest
import torch

SIMULATED_SM = int(os.environ.get("SIMULATED_SM", 0))
IS_INTERPRETED = not (SIMULATED_SM or torch.cuda.is_available())

INTERPRETED = pytest.mark.skipif(not IS_INTERPRETED, reason="needs Triton's interpreter")
SIMULATED = [pytest.mark.simulated, pytest.mark.skipif(not SIMULATED_SM, reason="needs the PTX simulator")]
# For a test that either can run.
ON_A_CPU = [pytest.mark.simulated, pytest.mark.skipif(not (IS_INTERPRETED or SIMULATED_SM), reason="a GPU runs Triton")]


def _speed_up_interpreter():
    """Spare the interpreter two kinds of work that change no result, and take most of its time."""
    from triton.runtime import interpreter

    # It redoes each integer operation in 64 bits, for an assertion that only its debug mode looks at.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language at every call of a jit function. Once a launch for each module is enough.
    patch_language, launch, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_unpatched(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch_unpatched


def start():
    """Choose what runs the kernels. This must be called before triton is first imported."""
    if IS_INTERPRETED:
        os.environ["TRITON_INTERPRET"] = "1"
        if importlib.util.find_spec("triton"):
            _speed_up_interpreter()
    elif SIMULATED_SM:
        sys.path.append(os.environ["PTXSIM"])
        import triton

        compiled = triton.JITFunction
        importlib.import_module("ptxsim").install(SIMULATED_SM)
        # The simulator hides that its kernels are compiled. Here its driver says where they run, as a real one does.
        triton.JITFunction = compiled
        triton.runtime.driver.active.get_active_torch_device = lambda: torch.device("cpu")
