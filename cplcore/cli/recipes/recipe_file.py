"""A recipe's TOML, with the recipes that it extends and the changes of `--set` folded in."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.settings import read_toml

SHIPPED = Path(__file__).parent / "shipped"
_SECTIONS = {"extends": str, "note": str, "published": str, "files": dict, "common": dict, "stages": dict}


class Assignment(NamedTuple):
    value: Any
    where: str  # for messages
    folder: Path  # that a relative path starts from


Assignments = dict[str, Assignment]


class RecipeFile(NamedTuple):
    top: Assignments
    files: Assignments
    common: Assignments
    stages: dict[str, Assignments]


def _locate(name: str, folder: Path) -> Path:
    for path in (folder / name, SHIPPED / f"{name}.toml"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    raise UserError(f"{folder / name}: no such recipe{did_you_mean(name, shipped)}; shipped: {', '.join(shipped)}")


def _table(values: Any, where: str, folder: Path) -> Assignments:
    if not isinstance(values, dict):
        raise UserError(f"{where} must be a table")
    return {key.replace("-", "_"): Assignment(value, where, folder) for key, value in values.items()}


def _read(path: Path, extended_by: tuple[Path, ...]) -> RecipeFile:
    if path.resolve() in extended_by:
        raise UserError(f"{path}: the recipe extends itself")
    own = read_toml(path)
    for key, value in own.items():
        if key not in _SECTIONS:
            raise UserError(f"{path}: unknown key {key!r}{did_you_mean(key, _SECTIONS)}; options go under [common]")
        if not isinstance(value, _SECTIONS[key]):
            raise UserError(f"{path}: {key!r} must be a {'string' if _SECTIONS[key] is str else 'table'}")
    recipe = RecipeFile({}, {}, {}, {})
    if "extends" in own:
        recipe = _read(_locate(own["extends"], path.parent), (*extended_by, path.resolve()))
    recipe.top.update(_table({key: own[key] for key in ("note", "published") if key in own}, str(path), path.parent))
    recipe.files.update(_table(own.get("files", {}), f"{path}: [files]", path.parent))
    recipe.common.update(_table(own.get("common", {}), f"{path}: [common]", path.parent))
    for name, values in own.get("stages", {}).items():
        recipe.stages.setdefault(name, {}).update(_table(values, f"{path}: [stages.{name}]", path.parent))
    return recipe


def _change(recipe: RecipeFile, change: str) -> None:
    target, equals, text = change.partition("=")
    section, _, key = target.rpartition(".")
    tables = recipe.stages | {"": recipe.common, "common": recipe.common, "files": recipe.files}
    if not (equals and key):
        raise UserError(f"--set {change}: expected KEY=VALUE")
    if section not in tables:
        raise UserError(f"--set {change}: no stage is named {section!r}{did_you_mean(section, tables)}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a string needs no quotes
    tables[section].update(_table({key: value}, f"--set {change}", Path()))


def read_recipe_file(name: str, changes: list[str]) -> RecipeFile:
    recipe = _read(_locate(name, Path()), ())
    if not recipe.stages:
        raise UserError(f"{name}: the recipe has no [stages.NAME] table")
    for change in changes:
        _change(recipe, change)
    return recipe
