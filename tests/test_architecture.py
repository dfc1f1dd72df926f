"""Which parts may import which, as docs/architecture.md gives it."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.commands import ROOT, finish, start
from tests.support.tiny_models import DEMO

# Each may import itself and those before it.
LAYERS = """method runtime settings defaults legacy corpus prompts model seq2seq decoding metrics evaluation translation
    preference training api cli recipes demo""".split()  # noqa: SIM905
UPWARD_IMPORTS = {
    ("settings", "corpus.languages"),  # the settings are validated against these three
    ("settings", "prompts.prompt_file"),
    ("settings", "metrics"),
    ("runtime.run_folder", "legacy"),
    ("model.model", "seq2seq.checkpoint"),  # only once a checkpoint turns out to be an encoder-decoder's
    ("cli", "recipes.pipeline"),  # only for `cpl run`
}
CORE = ["method", "model.packing", "model.decoder", "model.lora", "training.trainer", "training.loop"]


def runtime_imports(node, package, late):
    """Yield the names that a module imports when it runs. `late` includes the imports inside its functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif late or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from runtime_imports(child, package, late)


@cache
def import_graph(late=True):
    """Map each of our modules to those of ours that it imports."""
    files = {}
    for package in (ROOT / "cplcore", ROOT / "kernels/cpl_kernels"):
        for path in package.rglob("*.py"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path, ".".join(parts[:-1])
    graph = {}
    for module, (path, package) in files.items():
        names = list(runtime_imports(ast.parse(path.read_text()), package, late))
        assert not [name for name in names if name.startswith(("benchmarks", "tests", "examples"))], module
        graph[module] = {name if name in files else name.rpartition(".")[0] for name in names} & files.keys() - {module}
    return graph


def test_imports_run_one_way():
    for module, imported in import_graph().items():
        if module.startswith("cpl_kernels"):
            assert not [name for name in imported if name.startswith("cplcore")], module
        elif module not in ("cplcore", "cplcore.__main__"):
            importer = module.removeprefix("cplcore.")
            allowed = LAYERS[: LAYERS.index(importer.split(".")[0]) + 1]
            for name in (name.removeprefix("cplcore.") for name in imported if name.startswith("cplcore.")):
                assert name.split(".")[0] in allowed or (importer, name) in UPWARD_IMPORTS, f"{module} imports {name}"


def test_no_modules_import_each_other():
    TopologicalSorter(import_graph(late=False)).prepare()  # raises on a cycle


@pytest.mark.parametrize("module", CORE)
def test_the_core_knows_nothing_of_formats_metrics_reports_or_recipes(module):
    graph, reached, waiting = import_graph(), set(), [f"cplcore.{module}"]
    while waiting:
        new = graph[waiting.pop()] - reached - {"cplcore", "cplcore.settings"}  # the settings name every part's options
        reached |= new
        waiting += new
    outside = "corpus", "metrics", "evaluation", "preference", "recipes", "seq2seq", "cli"
    assert not [name for name in reached if name.startswith(tuple(f"cplcore.{part}" for part in outside))]


@pytest.mark.slow
def test_a_decoder_trains_and_samples_without_transformers_peft_or_the_seq2seq_package(tiny, tmp_path):
    without = "import sys; sys.modules.update(dict.fromkeys(['transformers', 'peft', 'cplcore.seq2seq']))"
    changes = [
        f"model={tiny(terse=True)}",
        "max_steps=1",
        "max_new_tokens=6",
        "sample.min_words=0",
        "sample.min_score=-1",
    ]
    finish(start("run demo", prelude=without, set=[*changes, f"sample.data={DEMO['test']}"], only="cpl", out=tmp_path))
    assert (tmp_path / "cpl/adapter").is_dir()
