"""A user's own scoring function: given, or named as `package.module:function` or `path/to/file.py:function`."""

import ast
import copy
import importlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import require_language
from cplcore.metrics.base import ByName, RatioMetric, Statistics
from cplcore.runtime.cache import make_room
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.files import digest, file_digest
from cplcore.settings import MetricSettings


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Each module that an import statement in `file` may stand for, as a path without its suffix."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            yield from (start.joinpath(*(node.module or "").split("."), alias.name) for alias in node.names)


def own_imports(file: Path, root: Path) -> list[Path]:
    """The files under `root`, the folder that `file` is imported from, that it imports directly or through others.

    `modulefinder` fails on namespace packages, and `sys.modules` lacks what a function imports only when it runs.
    """
    # Among installed libraries, only the file's own package is the user's.
    own = root / file.relative_to(root).parts[0] if root.name in ("site-packages", "dist-packages") else root
    found = [file]
    for importer in found:
        for module in (importer.with_suffix(""), *_imported(importer, root)):
            for step in (step for step in (module, *module.parents) if step != root and step.is_relative_to(own)):
                paths = step.with_name(f"{step.name}.py"), step / "__init__.py"
                found += [path for path in paths if path.is_file() and path not in found]
    return sorted(found[1:])


def _import(where: str) -> ModuleType:
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"{where}: no such file")
    # The installed command, unlike `python sample.py`, has no folder of the user's on its path.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if not file:
        return importlib.import_module(where)
    # Under a name of its own, since the file may be called metrics.py or comet.py.
    name = f"cpl_metric_{file_digest(file)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _source_signature(module: ModuleType) -> str:
    if not (name := getattr(module, "__file__", None)):
        return "file:none"
    file = Path(name).absolute()
    root = file.parents[module.__name__.count(".") + hasattr(module, "__path__")]
    imports = [file_digest(path) for path in own_imports(file, root)] if file.suffix == ".py" else []
    return f"file:{file_digest(file)[:12]}" + f"|imports:{digest(imports)[:12]}" * bool(imports)


class FunctionMetric(RatioMetric):
    """`function(sources, outputs, references)` takes three lists of one length, and returns as many scores."""

    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        # A function in memory may change with no trace in any file.
        self.name, self.signature, self.is_journaled = name, f"function:{name}", function is None
        self._function = self._find() if function is None else function
        self.needs_reference = getattr(self._function, "needs_reference", True)
        self.needs_source = getattr(self._function, "needs_source", False)
        self.needs_languages = getattr(self._function, "needs_languages", False)

    def with_languages(self, settings: MetricSettings) -> "FunctionMetric":
        """Passing them on by keyword, if the function asks for them."""
        if not self.needs_languages:
            return self
        source, target = (
            require_language(settings.language(side, self.name)).simplify_script().to_tag()
            for side in ("src_lang", "tgt_lang")
        )
        own = copy.copy(self)
        own._function = partial(self._function, src_lang=source, tgt_lang=target)
        own.signature += f"|languages:{source}>{target}"
        return own

    def _find(self) -> Callable[..., Any]:
        where, _, attribute = self.name.rpartition(":")
        with self._users_code():
            module = _import(where)
            self.signature += f"|{_source_signature(module)}"
        if not callable(function := getattr(module, attribute, None)):
            raise UserError(f"metric {self.name}: no such function{did_you_mean(attribute, dir(module))}")
        return function

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            is_theirs = place.filename != __file__ and not place.filename.startswith("<")
            at = f"{place.filename}:{place.lineno}: " if is_theirs else ""
            raise UserError(f"metric {self.name}: {at}{type(error).__name__}: {error}") from None

    def _scores(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> list[float]:
        if not outputs:
            return []
        make_room(math.inf)  # it may load a model of any size
        with self._users_code():
            returned = self._function([s.src for s in sentences], list(outputs), [s.ref for s in sentences])
            scores = [float(score) for score in returned]
        if len(scores) != len(outputs):
            raise UserError(f"metric {self.name}: it returned {len(scores)} scores for {len(outputs)} outputs")
        for sentence, score in zip(sentences, scores, strict=True):
            if not math.isfinite(score):
                raise UserError(f"metric {self.name}: it returned {score} for sentence {sentence.name}")
        return scores

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ByName:
        return {self.name: self._scores(sentences, outputs)}

    def statistics(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> Statistics:
        scored = [n for n, sentence in enumerate(sentences) if sentence.ref is not None or not self.needs_reference]
        rows = self._table([(0, 0)] * len(sentences))
        rows[scored, 0] = self._scores([sentences[n] for n in scored], [outputs[n] for n in scored])
        rows[scored, 1] = 1
        return rows
