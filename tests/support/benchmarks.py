"""Running a benchmark as a user does."""

import json
from unittest.mock import patch


def run_benchmark(program, arguments, folder):
    """Run a benchmark's module in this process with these command-line arguments, and return its result."""
    out = folder / "result.json"
    words = arguments.split() if isinstance(arguments, str) else arguments
    with patch("sys.argv", [program.__name__, *words, "--out", str(out)]):
        program.main()
    return json.loads(out.read_text())
