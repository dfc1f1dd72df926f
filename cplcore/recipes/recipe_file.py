"""A recipe's TOML, with the recipes that it extends and the changes of `--set` folded in."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from cplcore.runtime.errors import UserError, did_you_mean, log
from cplcore.runtime.text import read_toml

SHIPPED = Path(__file__).parent / "shipped"
EACH, EACH_DIRECTION, LANGUAGE_KEYS = "each", "each_direction", ("src_lang", "tgt_lang", "directions")
_TOP = {"note": str, "published": str, EACH_DIRECTION: list}
_SECTIONS = {"extends": str, **_TOP, "files": dict, "common": dict, EACH: dict, "stages": dict}
_KINDS = {str: "string", list: "list", dict: "table"}
_IN_A_LANGUAGE = ("data", "ref", "docs", "valid_data", "valid_corpus", "candidates", "hyp", "adapter")


class Assignment(NamedTuple):
    value: Any
    where: str  # for messages
    folder: Path  # that a relative path starts from


Assignments = dict[str, Assignment]


class Axis(NamedTuple):
    """What stages are repeated over: named tables of options, or a list of one option's values."""

    variants: dict[str, Assignments]
    running: list[str]  # all of them, unless a list keeps only some
    is_list: bool
    where: str


class RecipeFile(NamedTuple):
    top: Assignments
    files: Assignments
    common: Assignments
    stages: dict[str, Assignments]
    axes: dict[str, Axis]

    @property
    def variants(self) -> dict[str, Assignments]:
        """By their names in `--set`."""
        return {
            f"{EACH}.{axis}.{name}": table for axis, own in self.axes.items() for name, table in own.variants.items()
        }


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


def _axis(name: str, setting: Assignment, earlier: Axis | None) -> Axis:
    """Named variants are merged with the `earlier` ones. A list picks among those, or else is an option's values."""
    values, where, folder = setting
    if not (values and isinstance(values, list | dict)):
        raise UserError(f"{where}: {name!r} must be a list of values or a table of variants, and not empty")
    if isinstance(values, list) and earlier and not earlier.is_list:
        for unknown in (variant for variant in map(str, values) if variant not in earlier.variants):
            raise UserError(f"{where}: {name!r} has no variant {unknown!r}; it has {', '.join(earlier.variants)}")
        return earlier._replace(running=list(dict.fromkeys(map(str, values))))
    if isinstance(values, list):
        variants = {str(value): {name: setting._replace(value=value)} for value in values}
        if len(variants) < len(values):
            raise UserError(f"{where}: {name!r} has a value twice")
        return Axis(variants, list(variants), True, where)
    variants = earlier.variants if earlier and not earlier.is_list else {}
    for variant, options in values.items():
        variants.setdefault(variant, {}).update(_table(options, f"{where.removesuffix(']')}.{name}.{variant}]", folder))
    return Axis(variants, list(variants), False, where)


def _read(path: Path, extended_by: tuple[Path, ...]) -> RecipeFile:
    if path.resolve() in extended_by:
        raise UserError(f"{path}: the recipe extends itself")
    own = read_toml(path)
    for key, value in own.items():
        if key not in _SECTIONS:
            raise UserError(f"{path}: unknown key {key!r}{did_you_mean(key, _SECTIONS)}; options go under [common]")
        if not isinstance(value, _SECTIONS[key]):
            raise UserError(f"{path}: {key!r} must be a {_KINDS[_SECTIONS[key]]}")
    recipe = RecipeFile({}, {}, {}, {}, {})
    if "extends" in own:
        recipe = _read(_locate(own["extends"], path.parent), (*extended_by, path.resolve()))
        recipe.top.pop(EACH_DIRECTION, None)  # the new file's corpus or languages may be of one direction
    recipe.top.update(_table({key: own[key] for key in _TOP if key in own}, str(path), path.parent))
    recipe.files.update(_table(own.get("files", {}), f"{path}: [files]", path.parent))
    recipe.common.update(_table(own.get("common", {}), f"{path}: [common]", path.parent))
    for name, setting in _table(own.get(EACH, {}), f"{path}: [each]", path.parent).items():
        recipe.axes[name] = _axis(name, setting, recipe.axes.get(name))
    for name, values in own.get("stages", {}).items():
        recipe.stages.setdefault(name, {}).update(_table(values, f"{path}: [stages.{name}]", path.parent))
    return recipe


def _parsed(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text  # a string needs no quotes


def _change_axis(axes: dict[str, Axis], name: str, text: str, where: str) -> None:
    earlier, values = axes.get(name), _parsed(text)
    if not isinstance(values, list):
        as_value = str if earlier and not earlier.is_list else _parsed
        values = list(map(as_value, text.split(","))) if text else []
    axes[name] = _axis(name, Assignment(values, where, Path()), earlier)


def _change(recipe: RecipeFile, change: str) -> None:
    target, equals, text = change.partition("=")
    section, _, key = target.rpartition(".")
    tables = recipe.stages | recipe.variants | {"": recipe.common, "common": recipe.common, "files": recipe.files}
    if target.replace("-", "_") == EACH_DIRECTION:
        tables[""] = recipe.top
    if not (equals and key):
        raise UserError(f"--set {change}: expected KEY=VALUE")
    if section == EACH and EACH not in recipe.stages:
        return _change_axis(recipe.axes, key.replace("-", "_"), text, f"--set {change}")
    if section not in tables:
        raise UserError(f"--set {change}: no stage is named {section!r}{did_you_mean(section, tables)}")
    value = _parsed(text)
    if (tables[section] is recipe.top or key == EACH) and not isinstance(value, list):
        value = list(filter(None, str(value).split(",")))
    tables[section].update(_table({key: value}, f"--set {change}", Path()))


def _ties_to_one_direction(recipe: RecipeFile, had_pattern: bool) -> Assignment | None:
    """A --set of a language, or of one file where the recipe has one for each direction."""
    for table in (recipe.files, recipe.common, *recipe.stages.values(), *recipe.variants.values()):
        for key, own in table.items():
            names = map(str, own.value if isinstance(own.value, list) else [own.value])
            is_one_file = any(not name.startswith(("@", "$")) and "{languages}" not in name for name in names)
            is_text = table is recipe.files or key in _IN_A_LANGUAGE
            if own.where.startswith("--set") and (key in LANGUAGE_KEYS or (had_pattern and is_text and is_one_file)):
                return own
    return None


def read_recipe_file(name: str, changes: list[str]) -> RecipeFile:
    recipe = _read(_locate(name, Path()), ())
    if not recipe.stages:
        raise UserError(f"{name}: the recipe has no [stages.NAME] table")
    listed = recipe.top.get(EACH_DIRECTION)
    had_pattern = any("{languages}" in str(own.value) for own in recipe.files.values())
    for change in changes:
        _change(recipe, change)
    if listed and listed is recipe.top[EACH_DIRECTION] and (change_of := _ties_to_one_direction(recipe, had_pattern)):
        log.info("%s: running one direction; for several, add --set %s=en-de,...", change_of.where, EACH_DIRECTION)
        del recipe.top[EACH_DIRECTION]
    return recipe
