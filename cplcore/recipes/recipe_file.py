"""Reading a recipe's TOML, merged with the recipes that it extends and with the changes of `--set`."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.runtime.text import read_toml

SHIPPED = Path(__file__).parent / "shipped"
EACH, EACH_DIRECTION, LANGUAGE_KEYS = "each", "each_direction", ("src_lang", "tgt_lang", "directions")
_TOP_KEYS = {"note": str, "published": str, EACH_DIRECTION: list}
_ALL_KEYS = {"extends": str, **_TOP_KEYS, "files": dict, "common": dict, EACH: dict, "stages": dict}
_TYPE_NAMES = {str: "string", list: "list", dict: "table"}
_LANGUAGE_SPECIFIC_FILES = "data", "ref", "docs", "valid_data", "valid_corpus", "candidates", "hyp", "adapter"


class Assignment(NamedTuple):
    """A value in a recipe, and where it was given."""

    value: Any
    where: str  # for messages
    folder: Path  # that a relative path starts from

    @property
    def as_list(self) -> list[Any]:
        return self.value if isinstance(self.value, list) else [self.value]

    @property
    def is_from_set(self) -> bool:
        return self.where.startswith("--set")


Assignments = dict[str, Assignment]


class Axis(NamedTuple):
    """What stages are repeated over: named tables of options, or a list of one option's values."""

    variants: dict[str, Assignments]
    selected: list[str]  # the variants that run
    is_list: bool
    where: str


class RecipeFile(NamedTuple):
    top: Assignments  # the keys outside any table
    files: Assignments
    common: Assignments
    stages: dict[str, Assignments]
    axes: dict[str, Axis]

    @property
    def variants(self) -> dict[str, Assignments]:
        """The variants of all axes, by their names in `--set`."""
        return {
            f"{EACH}.{axis}.{name}": table for axis in self.axes for name, table in self.axes[axis].variants.items()
        }


def read_recipe_file(name: str, changes: list[str]) -> RecipeFile:
    recipe = _read(_locate(name, Path()), ())
    if not recipe.stages:
        raise UserError(f"{name}: the recipe has no [stages.NAME] table")
    has_file_per_direction = any("{languages}" in str(file.value) for file in recipe.files.values())
    for change in changes:
        _apply_change(recipe, change)
    directions = recipe.top.get(EACH_DIRECTION)
    if directions and not directions.is_from_set and (cause := _set_for_one_direction(recipe, has_file_per_direction)):
        log.info("%s: running one direction; for several, add --set %s=en-de,...", cause.where, EACH_DIRECTION)
        del recipe.top[EACH_DIRECTION]
    return recipe


def _locate(name: str, folder: Path) -> Path:
    for path in (folder / name, SHIPPED / f"{name}.toml"):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    raise UserError(f"{folder / name}: no such recipe{did_you_mean(name, shipped)}; shipped: {', '.join(shipped)}")


def _read(path: Path, extended_by: tuple[Path, ...]) -> RecipeFile:
    if path.resolve() in extended_by:
        raise UserError(f"{path}: the recipe extends itself")
    toml = read_toml(path)
    for key, value in toml.items():
        if key not in _ALL_KEYS:
            raise UserError(f"{path}: unknown key {key!r}{did_you_mean(key, _ALL_KEYS)}; options go under [common]")
        if not isinstance(value, _ALL_KEYS[key]):
            raise UserError(f"{path}: {key!r} must be a {_TYPE_NAMES[_ALL_KEYS[key]]}")
    recipe = RecipeFile({}, {}, {}, {}, {})
    if "extends" in toml:
        recipe = _read(_locate(toml["extends"], path.parent), (*extended_by, path.resolve()))
        recipe.top.pop(EACH_DIRECTION, None)  # the new file's corpus or languages may suit only one direction
    recipe.top.update(_table({key: toml[key] for key in _TOP_KEYS if key in toml}, str(path), path.parent))
    recipe.files.update(_table(toml.get("files", {}), f"{path}: [files]", path.parent))
    recipe.common.update(_table(toml.get("common", {}), f"{path}: [common]", path.parent))
    for name, setting in _table(toml.get(EACH, {}), f"{path}: [each]", path.parent).items():
        recipe.axes[name] = _axis(name, setting, recipe.axes.get(name))
    for name, values in toml.get("stages", {}).items():
        recipe.stages.setdefault(name, {}).update(_table(values, f"{path}: [stages.{name}]", path.parent))
    return recipe


def _table(values: Any, where: str, folder: Path) -> Assignments:
    if not isinstance(values, dict):
        raise UserError(f"{where} must be a table")
    return {key.replace("-", "_"): Assignment(value, where, folder) for key, value in values.items()}


def _axis(name: str, setting: Assignment, earlier: Axis | None) -> Axis:
    """Merge named variants with the `earlier` ones. A list selects among those, or else is an option's values."""
    values, where, folder = setting
    if not (values and isinstance(values, list | dict)):
        raise UserError(f"{where}: {name!r} must be a list of values or a table of variants, and not empty")
    if isinstance(values, list) and earlier and not earlier.is_list:
        if unknown := [variant for variant in map(str, values) if variant not in earlier.variants]:
            raise UserError(f"{where}: {name!r} has no variant {unknown[0]!r}; it has {', '.join(earlier.variants)}")
        return earlier._replace(selected=list(dict.fromkeys(map(str, values))))
    if isinstance(values, list):
        variants = {str(value): {name: setting._replace(value=value)} for value in values}
        if len(variants) < len(values):
            raise UserError(f"{where}: {name!r} has a value twice")
        return Axis(variants, list(variants), True, where)
    variants = earlier.variants if earlier and not earlier.is_list else {}
    for variant, options in values.items():
        variants.setdefault(variant, {}).update(_table(options, f"{where.removesuffix(']')}.{name}.{variant}]", folder))
    return Axis(variants, list(variants), False, where)


def _apply_change(recipe: RecipeFile, change: str) -> None:
    target, equals, text = change.partition("=")
    section, _, key = target.rpartition(".")
    where, value = f"--set {change}", _parse_value(text)
    if not (equals and key):
        raise UserError(f"{where}: expected KEY=VALUE")
    if section == EACH and EACH not in recipe.stages:
        earlier = recipe.axes.get(name := key.replace("-", "_"))
        if not isinstance(value, list):
            parse = str if earlier and not earlier.is_list else _parse_value  # variants are selected by name
            value = list(map(parse, text.split(","))) if text else []
        recipe.axes[name] = _axis(name, Assignment(value, where, Path()), earlier)
        return
    tables = recipe.stages | recipe.variants | {"": recipe.common, "common": recipe.common, "files": recipe.files}
    if section not in tables:
        raise UserError(f"{where}: no stage is named {section!r}{did_you_mean(section, tables)}")
    table = recipe.top if target.replace("-", "_") == EACH_DIRECTION else tables[section]
    if (table is recipe.top or key == EACH) and not isinstance(value, list):
        value = list(filter(None, str(value).split(",")))
    table.update(_table({key: value}, where, Path()))


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text  # a string needs no quotes


def _set_for_one_direction(recipe: RecipeFile, has_file_per_direction: bool) -> Assignment | None:
    """Find a --set of a language, or of one file where the recipe has a file for each direction."""
    for table in (recipe.files, recipe.common, *recipe.stages.values(), *recipe.variants.values()):
        for key, setting in table.items():
            names = map(str, setting.as_list)
            is_one_file = any(not name.startswith(("@", "$")) and "{languages}" not in name for name in names)
            replaces_files = has_file_per_direction and (table is recipe.files or key in _LANGUAGE_SPECIFIC_FILES)
            if setting.is_from_set and (key in LANGUAGE_KEYS or (replaces_files and is_one_file)):
                return setting
    return None
