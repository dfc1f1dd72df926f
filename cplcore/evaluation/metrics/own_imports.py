"""The source files that a user's module is made of, found without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Each module that an import statement in `file` may stand for, as a path without its suffix."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            yield from (start.joinpath(*(node.module or "").split("."), alias.name) for alias in node.names)


def own_imports(file: Path, root: Path) -> list[Path]:
    """The files under `root`, the folder that `file` is imported from, that it imports directly or through others."""
    # Among installed libraries, only the file's own package is the user's.
    own = root / file.relative_to(root).parts[0] if root.name in ("site-packages", "dist-packages") else root
    found = [file]
    for importer in found:
        for module in (importer.with_suffix(""), *_imported(importer, root)):
            for step in (step for step in (module, *module.parents) if step != root and step.is_relative_to(own)):
                paths = step.with_name(f"{step.name}.py"), step / "__init__.py"
                found += [path for path in paths if path.is_file() and path not in found]
    return sorted(found[1:])
