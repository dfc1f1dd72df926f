"""A user's scoring function as a metric: given in Python, or named as `package.module:function` or `file.py:function`.

A named function's signature hashes its file and the user's files that it imports, so an edit invalidates stored scores.
"""

import ast
import copy
import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cplcore.corpus.corpus import Sentence
from cplcore.corpus.languages import require_language
from cplcore.metrics.base import MeanMetric, ScoresByName
from cplcore.runtime.cache import make_room
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.files import digest, file_digest
from cplcore.settings import MetricSettings


class FunctionMetric(MeanMetric):
    """Calls `function(sources, outputs, references)`, which takes three equally long lists and returns the scores."""

    def __init__(self, name: str, function: Callable[..., Any] | None = None) -> None:
        self.name, self.signature = name, f"function:{name}"
        self.is_journaled = function is None  # a function in memory may change with no trace in any file
        if function is None:
            location, _, attribute = name.rpartition(":")
            with self._users_code():
                module = _import_module(location)
                self.signature += f"|{_source_signature(module)}"
            function = getattr(module, attribute, None)
            if not callable(function):
                raise UserError(f"metric {name}: no such function{did_you_mean(attribute, dir(module))}")
        self._function = function
        self.needs_reference = getattr(function, "needs_reference", True)
        self.needs_source = getattr(function, "needs_source", False)
        self.needs_languages = getattr(function, "needs_languages", False)
        self.needs_columns = getattr(function, "needs_columns", False)
        self._applies_to = getattr(function, "applies_to", None)

    def with_languages(self, settings: MetricSettings) -> "FunctionMetric":
        """Return a metric that passes the languages to the function, if the function asks for them."""
        if not self.needs_languages:
            return self
        source, target = (
            require_language(settings.language(side, self.name)).simplify_script().to_tag()
            for side in ("src_lang", "tgt_lang")
        )
        metric = copy.copy(self)
        metric._function = partial(self._function, src_lang=source, tgt_lang=target)
        metric.signature += f"|languages:{source}>{target}"
        return metric

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        """Turn an exception in the user's code into a one-line error that names the file and line."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            in_users_file = frame.filename != __file__ and not frame.filename.startswith("<")
            location = f"{frame.filename}:{frame.lineno}: " if in_users_file else ""
            raise UserError(f"metric {self.name}: {location}{type(error).__name__}: {error}") from None

    def applies_to(self, sentence: Sentence) -> bool:
        if self._applies_to:
            with self._users_code():
                return super().applies_to(sentence) and bool(self._applies_to(sentence))
        return super().applies_to(sentence)

    def score_candidates(self, sentences: Sequence[Sentence], outputs: Sequence[str]) -> ScoresByName:
        if not outputs:
            return {self.name: []}
        make_room(math.inf)  # the function may load a model of any size
        columns = {"columns": [dict(sentence.fields) for sentence in sentences]} if self.needs_columns else {}
        with self._users_code():
            returned = self._function([s.src for s in sentences], list(outputs), [s.ref for s in sentences], **columns)
            scores = [float(score) for score in returned]
        if len(scores) != len(outputs):
            raise UserError(f"metric {self.name}: it returned {len(scores)} scores for {len(outputs)} outputs")
        for sentence, score in zip(sentences, scores, strict=True):
            if not math.isfinite(score):
                raise UserError(f"metric {self.name}: it returned {score} for sentence {sentence.name}")
        return {self.name: scores}


def code_digest(function: Callable[..., Any]) -> str:
    """Hash the bytecode of a function in memory. What it calls, and the variables that it reads, do not count."""

    def described(value: object) -> object:
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, list(map(described, value.co_consts))]
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    function = function.func if isinstance(function, partial) else function
    return digest(described(getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)))  # type: ignore[operator]


def _import_module(location: str) -> ModuleType:
    file = Path(location).expanduser().resolve() if location.endswith(".py") else None
    if file and not file.is_file():
        raise UserError(f"{location}: no such file")
    # The installed command, unlike `python sample.py`, has no folder of the user's on its path.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if not file:
        return importlib.import_module(location)
    name = f"cpl_metric_{file_digest(file)}"  # not the file's name, which may be metrics.py or comet.py
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _source_signature(module: ModuleType) -> str:
    if not (filename := getattr(module, "__file__", None)):
        return "file:none"
    file = Path(filename).absolute()
    signature = f"file:{file_digest(file)[:12]}"
    root = file.parents[module.__name__.count(".") + hasattr(module, "__path__")]  # its entry in `sys.path`
    if file.suffix == ".py" and (imports := _imported_files(file, root)):
        signature += f"|imports:{digest([file_digest(path) for path in imports])[:12]}"
    return signature


def _imported_files(file: Path, root: Path) -> list[Path]:
    """Return the user's files under `root` that `file` imports, directly or through others.

    It reads import statements, since `sys.modules` lacks what a function imports only when it runs, and `modulefinder`
    fails on namespace packages.
    """
    # Among installed libraries, only the file's package is the user's.
    project = root / file.relative_to(root).parts[0] if root.name in ("site-packages", "dist-packages") else root
    files = [file]
    for importer in files:  # the list grows as files are found
        modules = [importer.with_suffix("")]
        for node in ast.walk(ast.parse(importer.read_bytes(), importer)):
            if isinstance(node, ast.Import):
                modules += [root.joinpath(*alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = importer.parents[node.level - 1] if node.level else root
                modules += [start.joinpath(*(node.module or "").split("."), alias.name) for alias in node.names]
        packages = [package for module in modules for package in module.parents]  # these are imported with a module
        for module in dict.fromkeys(modules + packages):
            if module != root and module.is_relative_to(project):
                paths = module.with_name(f"{module.name}.py"), module / "__init__.py"
                files += [path for path in paths if path.is_file() and path not in files]
    return sorted(files[1:])
