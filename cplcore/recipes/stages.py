"""Turning a recipe into validated stages: each a `cpl` command with its options, and a folder of its name.

A stage's table gives one copy for each combination of its axes' variants, and that again for each direction.
"""

import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, get_args

from cplcore.cli.download import is_url
from cplcore.cli.options import SUBCOMMANDS
from cplcore.cli.parsing import checked_table
from cplcore.corpus.directions import direction_names
from cplcore.corpus.languages import language_code, language_pair
from cplcore.metrics import part_names
from cplcore.recipes.recipe_file import (
    EACH,
    EACH_DIRECTION,
    LANGUAGE_KEYS,
    SHIPPED,
    Assignment,
    Assignments,
    Axis,
    RecipeFile,
)
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.settings import MBR_OPTIONS, ONLY_TO_TRANSLATE, Direction, File, GrpoSettings

SEED_AXIS = "seed"  # the axis over which the report takes the mean
_COMMANDS = "corpus", "init", "train", "sample", "rounds", "eval", "export"
_STAGE_KEYS = {"command": str, "system": str, "baseline": bool, EACH: list}  # these are not the command's options
_FOLDER_OR_HUB_NAME = "model", "adapter"

_Combination = dict[str, str]  # a variant's name for each axis


@dataclass
class Stage:
    name: str
    command: str
    folder: Path
    system: str  # an eval stage's row in the report
    is_baseline: bool
    values: dict[str, Any] = field(default_factory=dict)  # the options, with absolute paths
    inputs: list[str] = field(default_factory=list)  # those paths, and URLs
    needs: set[str] = field(default_factory=set)  # the stages whose output is among them
    direction: str = ""  # only in a recipe with `each_direction`
    label: str = ""  # its folder, relative to the run's
    combination: _Combination = field(default_factory=dict)  # only in a repeated stage

    def options(self, **replaced: Any) -> Any:
        return SUBCOMMANDS[self.command].options.checked(self.values | replaced | {"out": self.folder})

    @property
    def metrics(self) -> list[str]:
        """The names of all metrics that the stage loads."""
        options = self.options()
        if self.command == "eval":
            qe_metric = options.qe_metric if "qe" in options.rerank else None
            names = [*options.metrics, qe_metric, options.mbr_metric if options.mbr else None]
        elif self.command in ("train", "rounds"):
            names = [options.valid_metric, options.metric if self.command == "rounds" or options.is_online else None]
        else:
            scores = self.command == "sample" and (
                "metric" in self.values or options.consensus or not options.candidates
            )
            names = [options.metric] if scores else []
        return [part for name in names if name for part in part_names(name)]


_Copies = dict[str, list[Stage]]  # what a name stands for: all copies of a stage, or one of them


def read_all_stages(recipe: RecipeFile, out: Path, only: list[str]) -> list[Stage]:
    """Return each direction's stages. The direction of [common] writes to `out`, and each other to a subfolder."""
    setting = recipe.top.get(EACH_DIRECTION)
    if not (setting and setting.value):
        return read_stages(recipe, out, only)
    common = Direction(*(str(recipe.common[key].value) if key in recipe.common else None for key in Direction._fields))
    all_stages = []
    for direction, name in direction_names(_listed_directions(recipe, setting)).items():
        if name in recipe.stages:
            raise UserError(f"[stages.{name}]: that is the name of a direction's folder")
        if len(set(direction_names([common, direction]).values())) == 1:
            stages = read_stages(recipe, out, only)
        else:
            languages = {key: setting._replace(value=language) for key, language in direction.languages.items()}
            stages = read_stages(recipe._replace(common=recipe.common | languages), out / name, only)
        for stage in stages:
            stage.direction, stage.label = name, stage.folder.relative_to(out.absolute()).as_posix()
        all_stages += stages
    return all_stages


def _listed_directions(recipe: RecipeFile, setting: Assignment) -> list[Direction]:
    directions = []
    for name in setting.value:
        if not (isinstance(name, str) and (pair := language_pair(name)) and "-".join(pair) == name):
            raise UserError(f"{setting.where}: {EACH_DIRECTION!r}: {name!r} is not two languages, as in en-de")
        directions.append(Direction(*pair))
    if len(set(direction_names(directions).values())) < len(directions):
        raise UserError(f"{setting.where}: {EACH_DIRECTION!r} names a direction twice")
    tables = *recipe.stages.values(), *recipe.variants.values()
    if languages := [table[key] for table in tables for key in LANGUAGE_KEYS if key in table]:
        raise UserError(f"{languages[0].where}: with {EACH_DIRECTION!r}, a stage has no languages of its own")
    return directions


def read_stages(recipe: RecipeFile, out: Path, only: list[str]) -> list[Stage]:
    """Validate all stages of one direction. Return them, or just those in `only` and those that they need."""
    _check_common_and_files(recipe)
    stages: list[Stage] = []
    by_name: _Copies = {}
    report_rows: dict[str, object] = {}
    for name in recipe.stages:
        copies = _read_copies(name, recipe, by_name, out)
        for stage in copies:
            if stage.combination and (stage.name in by_name or stage.name in recipe.stages):
                raise UserError(f"[stages.{name}]: the name of its copy {stage.name!r} is taken")
            row = name, {**stage.combination, SEED_AXIS: None}  # copies that differ only in their seed share a row
            if stage.command == "eval" and report_rows.setdefault(stage.system, row) != row:
                raise UserError(f"two eval stages have the system name {stage.system!r}")
            by_name[stage.name] = [stage]
        by_name[name] = copies
        stages += copies
    _check_axes(recipe)
    if unknown := sorted(set(only) - by_name.keys()):
        raise UserError(f"--only: no stage is named {unknown[0]!r}{did_you_mean(unknown[0], by_name)}")
    wanted = {stage.name for name in only or by_name for stage in by_name[name]}
    for stage in reversed(stages):
        if stage.name in wanted:
            wanted |= stage.needs
    return [stage for stage in stages if stage.name in wanted]


def _option_names(*commands: str) -> set[str]:
    return {name for command in commands for name in SUBCOMMANDS[command].options.model_fields}


def _check_common_and_files(recipe: RecipeFile) -> None:
    known = _option_names(*_COMMANDS) - {"baseline"}
    for key, setting in recipe.common.items():
        if key not in known:
            raise UserError(f"{setting.where}: unknown key {key!r}{did_you_mean(key, known)}")
    tables = recipe.common, *recipe.stages.values(), *recipe.variants.values()
    used = {str(item)[1:] for table in tables for setting in table.values() for item in setting.as_list}  # without $
    for key, setting in recipe.files.items():
        if key not in used and setting.value and not setting.where.startswith(str(SHIPPED)):
            raise UserError(f"{setting.where}: no stage uses the file {key!r}{did_you_mean(key, used)}")


def _check_axes(recipe: RecipeFile) -> None:
    """Refuse an axis, or an option of a variant, that reaches no stage."""
    for name, axis in recipe.axes.items():
        commands = [table["command"].value for table in recipe.stages.values() if name in _axes_of(table, recipe)]
        if not commands:
            raise UserError(f"{axis.where}: no stage has {name!r} in its {EACH!r}")
        known = _option_names(*commands) - {"baseline"}
        for key, setting in (item for table in axis.variants.values() for item in table.items()):
            if key not in known:
                hint = did_you_mean(key, known)
                raise UserError(f"{setting.where}: no stage that names {name!r} takes {key!r}{hint}")


# ---- The copies of a stage ----


def _read_copies(name: str, recipe: RecipeFile, earlier: _Copies, out: Path) -> list[Stage]:
    """Return a copy for each combination of the axes that the stage lists, and of those of the stages that it reads."""
    table, axes = recipe.stages[name], recipe.axes
    if not re.fullmatch(r"\w[\w+-]*", name) or name in ("common", "files"):
        raise UserError(f"[stages.{name}]: a name holds letters, digits, '_', '+' and '-', and is not a section's")
    given = {key: table[key].value for key in _STAGE_KEYS if key in table}
    for key, value in given.items():
        if not isinstance(value, _STAGE_KEYS[key]):
            raise UserError(f"{table[key].where}: {key!r} must be a {_STAGE_KEYS[key].__name__}, not {value!r}")
    where = next(iter(table.values())).where if table else f"[stages.{name}]"
    if (command := given.get("command", "")) not in _COMMANDS:
        hint = "" if "command" in given else did_you_mean(name, earlier)
        raise UserError(f"{where}: 'command' must be one of {', '.join(_COMMANDS)}{hint}")

    copies, listed_axes = [], _axes_of(table, recipe)
    for variants in product(*(axes[axis].selected for axis in listed_axes)):
        listed = dict(zip(listed_axes, variants, strict=True))
        settings = _merged_settings(command, table, _variant_options(listed, axes), recipe.common)
        known = _option_names(command)
        if command == "train" and not ("objective" in settings and settings["objective"].value == "grpo"):
            known = known - GrpoSettings.model_fields.keys()
        paths = [str(path) for key in settings if _is_file_option(command, key) for path in settings[key].as_list]
        read = [path[1:].partition("/")[0] for path in paths if path.startswith("@")]
        combinations, inherited_axes = [listed], set[str]()
        for source in (source for source in read if source in earlier and source in recipe.stages):
            inherited = [copy.combination for copy in earlier[source]]
            inherited_axes.update(*inherited)
            combinations = [ours | theirs for ours in combinations for theirs in inherited if _agree(ours, theirs)]
        for axis in listed.keys() - inherited_axes:
            if all(map(known.isdisjoint, axes[axis].variants.values())):
                raise UserError(f"{table[EACH].where}: {command} has no use for {axis!r}, so its copies would be alike")
        for combination in combinations:
            copy = "-".join([name, *(re.sub(r"[^\w.+-]+", "_", label) for label in _labels(combination, axes))])
            system = _system_name(table.get("system", Assignment(name, where, out)), combination, axes)
            stage = Stage(copy, command, out.absolute() / copy, system, bool(given.get("baseline")))
            stage.label, stage.combination = copy, combination
            _set_options(stage, settings, recipe, earlier, f"{where}, as {copy}" if combination else where)
            copies.append(stage)
    return copies


def _axes_of(table: Assignments, recipe: RecipeFile) -> list[str]:
    if EACH not in table:
        return []
    names = list(dict.fromkeys(str(name).replace("-", "_") for name in table[EACH].value))
    for name in names:
        if name not in recipe.axes:
            raise UserError(f"{table[EACH].where}: [each] has no axis named {name!r}{did_you_mean(name, recipe.axes)}")
    return names


def _agree(first: _Combination, second: _Combination) -> bool:
    return all(second.get(axis, variant) == variant for axis, variant in first.items())


def _labels(combination: _Combination, axes: dict[str, Axis]) -> list[str]:
    """Return a label for each variant, such as "CPO" or "seed3", in the order of [each] but with the seed last."""
    in_order = sorted((axis for axis in axes if axis in combination), key=lambda axis: axis == SEED_AXIS)
    return [axis + combination[axis] if axes[axis].is_list else combination[axis] for axis in in_order]


def _system_name(system: Assignment, combination: _Combination, axes: dict[str, Axis]) -> str:
    """Fill in each `{axis}` of a copy's row name, and append the variants that it does not mention."""
    unmentioned = {axis: variant for axis, variant in combination.items() if axis != SEED_AXIS}

    def variant_name(match: re.Match[str]) -> str:
        if (axis := match[1].replace("-", "_")) not in combination:
            raise UserError(f"{system.where}: the stage is not repeated over {axis!r}{did_you_mean(axis, combination)}")
        unmentioned.pop(axis, None)
        return combination[axis]

    name = re.sub(r"\{([\w-]+)\}", variant_name, system.value) if combination else system.value
    return " ".join([name, *_labels(unmentioned, axes)])


# ---- The options of one copy ----


def _variant_options(combination: _Combination, axes: dict[str, Axis]) -> Assignments:
    options: Assignments = {}
    for axis, variant in combination.items():
        for key, setting in axes[axis].variants[variant].items():
            if key in options:
                raise UserError(f"{setting.where}: {key!r} is also set by another axis, in {options[key].where}")
            options[key] = setting
    return options


def _merged_settings(command: str, table: Assignments, variant: Assignments, common: Assignments) -> Assignments:
    """Merge, from the lowest precedence to the highest: [common], the stage's table, the variant, and `--set`."""
    inherited = _option_names(command)  # what the stage takes from [common] and the variant
    from_set = {key: setting for key, setting in table.items() if setting.is_from_set}
    given = table | {key: setting for key, setting in variant.items() if key in inherited} | from_set
    if given.keys() & {"candidates", "hyp"}:  # these work from files, with no model
        inherited -= {"data", "add_reference", "add_outputs", "beams", *MBR_OPTIONS, *_FOLDER_OR_HUB_NAME}
    if "data" in table and str(table["data"].value).startswith("@"):
        inherited -= {"ref", "docs", "columns", "encoding"}  # these describe the corpus that an earlier stage read
        if "directions" in common and "," in ",".join(map(str, common["directions"].as_list)):
            inherited -= {"directions"}  # each row of a mix now names its direction
    objective = (common | given)["objective"].value if "objective" in common | given else None
    if objective in ("lm", "sft", "grpo"):
        inherited -= {"loss", "target_margin"}  # so that `--set loss=dpo` reaches only preference training
    if objective == "grpo":
        inherited -= {"beta", "nll", "label_smoothing"}
    elif command == "train":  # a change of an option that it does not use must not have the stage trained again
        inherited -= GrpoSettings.model_fields.keys()
        if not {*given, *common} & {"valid_corpus", "valid_metric"}:
            inherited -= ONLY_TO_TRANSLATE
    given = {key: given[key] for key in given if key not in _STAGE_KEYS and (key in table or key in inherited)}
    return {key: setting for key, setting in common.items() if key in inherited} | given


def _set_options(stage: Stage, settings: Assignments, recipe: RecipeFile, earlier: _Copies, where: str) -> None:
    for key, setting in settings.items():
        if key == "out":
            raise UserError(f"{setting.where}: a stage's folder follows from its name; leave out 'out'")
        if key == "dry_run":
            raise UserError(f"{setting.where}: a stage must write its output; for a plan, use `cpl run --dry-run`")
        stage.values |= checked_table(SUBCOMMANDS[stage.command].options, {key: setting.value}, setting.where)
    for key, setting in settings.items():
        if _is_file_option(stage.command, key):
            paths = [_add_input(stage, key, setting._replace(value=name), recipe, earlier) for name in setting.as_list]
            stage.values[key] = paths if isinstance(setting.value, list) else paths[0]
    try:
        stage.options()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _is_file_option(command: str, key: str) -> bool:
    if not (option := SUBCOMMANDS[command].options.model_fields.get(key)):
        return False
    return key in ("data", *_FOLDER_OR_HUB_NAME) or option.annotation is Path or File in get_args(option.annotation)


def _add_input(stage: Stage, key: str, setting: Assignment, recipe: RecipeFile, earlier: _Copies) -> str:
    """Resolve a path, `$file`, `@stage/file`, URL or hub name to what the command takes, and note it in the stage."""
    name, where = setting.value, f"{setting.where}: {key!r}"
    if name.startswith("$"):
        file = recipe.files.get(name[1:])
        if not (file and isinstance(file.value, str)):
            raise UserError(f"{where}: [files] has no path named {name[1:]!r}")
        if not file.value:
            raise UserError(f"the recipe needs a file of yours: add --set files.{name[1:]}=PATH")
        setting, name, where = file, file.value, f"{file.where}: {name[1:]!r}"
    if "{languages}" in name:
        languages = filter(None, map(stage.values.get, ("src_lang", "tgt_lang")))
        name = name.replace("{languages}", "-".join(sorted(map(language_code, languages))))
    if is_url(name):
        stage.inputs.append(name)
        return name
    path = setting.folder / Path(name).expanduser()
    if name.startswith("@"):
        source, slash, inside = name[1:].partition("/")
        if source not in earlier:
            raise UserError(f"{where}: no earlier stage is named {source!r}{did_you_mean(source, earlier)}")
        if source in recipe.stages:  # else it names one copy
            source = next(copy.name for copy in earlier[source] if _agree(copy.combination, stage.combination))
        stage.needs.add(source)
        path = stage.folder.parent / (source + slash + inside)
    elif not path.exists():
        if key in _FOLDER_OR_HUB_NAME:
            return name
        raise UserError(f"{where}: no such file: {path}")
    stage.inputs.append(str(path.absolute()))
    return stage.inputs[-1]
