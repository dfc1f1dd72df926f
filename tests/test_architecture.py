import ast
import re
import sys
import traceback
from collections import Counter
from graphlib import TopologicalSorter

from tests.support.commands import ROOT, finish, start, write_jsonl
from tests.support.oracle import example_pairs
from tests.support.tiny_models import DEMO

# A package may import itself and those before it.
LAYERS = ["runtime", "corpus", "prompts", "model", "decoding", "evaluation", "preference", "training", "cli"]
SOURCES = {path: path.read_text() for path in (ROOT / "cplcore").rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parent.name if node.level else None
            module = ".".join(filter(None, [package, node.module]))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def import_graph(package):
    def name(path):
        return ".".join(path.relative_to(package.parent).with_suffix("").parts)

    return {name(path): set(imports(path)) for path in package.rglob("*.py")}


def test_the_packages_are_the_layers_and_the_tests_mirror_them():
    assert {path.relative_to(ROOT / "cplcore").parts[0] for path in SOURCES} == {*LAYERS, "__init__.py", "__main__.py"}
    assert all(any((ROOT / "tests" / layer).glob("test_*.py")) for layer in LAYERS)


def test_imports_run_one_way():
    for module, imported in import_graph(ROOT / "cplcore").items():
        own = module.split(".")[1]
        for name in imported:
            assert not name.startswith(("benchmarks", "tests", "examples")), f"{module} imports {name}"
            if own in LAYERS and name.startswith("cplcore.") and name != "cplcore.__version__":
                assert name.split(".")[1] in LAYERS[: LAYERS.index(own) + 1], f"{module} imports {name}"
    for module, imported in import_graph(ROOT / "kernels/cpl_kernels").items():
        assert not any(name.startswith("cplcore") for name in imported), module


def test_only_the_command_line_parses_options_opens_process_groups_and_takes_locks():
    for word in ("argparse", "init_process_group", "filelock"):
        assert {path.parent.name for path, text in SOURCES.items() if word in text} == {"cli"}, word


def test_one_name_is_one_thing():
    names = Counter()
    for text in SOURCES.values():
        for node in ast.parse(text).body:
            defined = [node.name] if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
            defined += [own.id for own in getattr(node, "targets", ()) if isinstance(own, ast.Name)]
            names.update(name for name in defined if name[0] != "_")
    # Each verb has its `run`, each program its `main`, and each family its `shape`.
    assert {name for name, count in names.items() if count > 1} <= {"run", "main", "shape"}


def test_a_step_runs_through_the_files_that_the_manual_lists(tiny, tmp_path, cpl):
    section = (ROOT / "docs/architecture.md").read_text().split("## One step")[1].split("\n## ")[0]
    listed, on_the_way = re.findall(r"^\d\. `(\S+\.py)`", section, re.M), []

    def watch(frame, event, _):
        caller = frame.f_back and frame.f_back.f_code.co_filename
        if event == "call" and frame.f_code.co_name in ("tree_attention", "preference_loss") and "cplcore" in caller:
            on_the_way.extend(own.filename.partition("/cplcore/")[2] for own in traceback.extract_stack(frame))

    pairs = write_jsonl(tmp_path / "pairs.jsonl", example_pairs(1))
    sys.setprofile(watch)
    try:
        cpl("train", objective="cpl", model=tiny(), data=pairs, max_steps=1, device="cpu", out=tmp_path / "out")
    finally:
        sys.setprofile(None)
    assert list(dict.fromkeys(filter(None, on_the_way))) == listed and len(listed) <= 8


def test_no_modules_import_each_other():
    graph = import_graph(ROOT / "cplcore") | import_graph(ROOT / "kernels/cpl_kernels")
    order = list(TopologicalSorter(graph).static_order())  # raises on a cycle
    assert order.index("cplcore.training.trainer") < order.index("cplcore.training.loop")


def test_training_and_sampling_need_neither_transformers_nor_peft(tiny, tmp_path):
    without = "import sys; sys.modules['transformers'] = sys.modules['peft'] = None"
    changes = [
        f"model={tiny(terse=True)}",
        "max_steps=1",
        "max_new_tokens=6",
        "sample.min_words=0",
        "sample.min_score=-1",
    ]
    finish(start("run demo", prelude=without, set=[*changes, f"sample.data={DEMO['test']}"], only="cpl", out=tmp_path))
    assert (tmp_path / "cpl/adapter").is_dir()
