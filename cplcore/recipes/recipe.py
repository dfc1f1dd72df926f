"""A recipe as checked stages: each a `cpl` command with its options, and its output in a folder of its name."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from cplcore.cli.download import is_url
from cplcore.cli.options import VERBS
from cplcore.cli.parsing import checked_table
from cplcore.corpus.languages import language_code
from cplcore.recipes.recipe_file import EACH, SHIPPED, Assignment, Assignments, RecipeFile
from cplcore.recipes.variants import (
    SEED,
    Choice,
    agree,
    copy_name,
    own_choices,
    row_name,
    variant_options,
    with_inherited,
)
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.settings import MBR_OPTIONS, ONLY_TO_TRANSLATE, File, Settings

STAGE_COMMANDS = ("corpus", "init", "train", "sample", "rounds", "eval", "export")
_OWN_KEYS = {"command": str, "system": str, "baseline": bool, EACH: list}
_FOLDER_OR_HUB_NAME = ("model", "adapter")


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
    direction: str = ""  # in a recipe that runs for each of several
    label: str = ""  # its folder, from the run's
    choice: Choice = field(default_factory=dict)  # of a repeated stage's copy

    def __post_init__(self) -> None:
        self.label = self.label or self.name

    @property
    def kind(self) -> type[Settings]:
        return VERBS[self.command].options

    @property
    def metrics(self) -> list[str]:
        options = self.options()
        if self.command == "eval":
            choosing = [options.qe_metric] * ("qe" in options.rerank) + [options.mbr_metric] * bool(options.mbr)
            return [*options.metrics, *choosing]
        if self.command in ("train", "rounds"):
            return [*filter(None, (options.valid_metric, getattr(options, "metric", None)))]
        uses_one = self.command == "sample" and ("metric" in self.values or options.consensus or not options.candidates)
        return [options.metric] if uses_one else []

    def options(self, **replaced: Any) -> Any:
        return self.kind.checked(self.values | replaced | {"out": self.folder})


_Copies = dict[str, list[Stage]]  # what a name stands for: a stage's copies, or one of them


def _names_files(kind: type[Settings], key: str) -> bool:
    annotation = kind.model_fields[key].annotation
    return key in ("data", *_FOLDER_OR_HUB_NAME) or annotation is Path or File in get_args(annotation)


def _listed(setting: Assignment) -> list[Any]:
    return setting.value if isinstance(setting.value, list) else [setting.value]


def _resolve(stage: Stage, key: str, setting: Assignment, recipe: RecipeFile, earlier: _Copies) -> str:
    """A path, `$file` of the [files] table, `@stage/file`, URL or hub name, as the command takes it."""
    name, where = setting.value, f"{setting.where}: {key!r}"
    if name.startswith("$"):
        if not isinstance((entry := recipe.files.get(name[1:], Assignment(None, "", Path()))).value, str):
            raise UserError(f"{where}: [files] has no path named {name[1:]!r}")
        if not entry.value:
            raise UserError(f"the recipe needs a file of yours: add --set files.{name[1:]}=PATH")
        setting, name, where = entry, entry.value, f"{entry.where}: {name[1:]!r}"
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
        copies = earlier[source]
        source = next(own.name for own in copies if own.name == source or agree(own.choice, stage.choice))
        stage.needs.add(source)
        path = stage.folder.parent / (source + slash + inside)
    elif not path.exists():
        if key in _FOLDER_OR_HUB_NAME:
            return name
        raise UserError(f"{where}: no such file: {path}")
    stage.inputs.append(str(path.absolute()))
    return stage.inputs[-1]


def _settings(command: str, own: Assignments, variant: Assignments, common: Assignments) -> Assignments:
    """A variant's value wins over the stage's own, or its copies would all be alike; only `--set` wins over both."""
    inherited = set(VERBS[command].options.model_fields)
    changed = {key: setting for key, setting in own.items() if setting.where.startswith("--set")}
    given = own | {key: setting for key, setting in variant.items() if key in inherited} | changed
    if given.keys() & {"candidates", "hyp"}:  # these work from files, with no model
        inherited -= {"data", "add_reference", "add_outputs", "beams", *MBR_OPTIONS, *_FOLDER_OR_HUB_NAME}
    if "data" in own and str(own["data"].value).startswith("@"):  # these describe the corpus that an earlier stage read
        inherited -= {"ref", "docs", "columns", "encoding"}
        if "directions" in common and "," in ",".join(map(str, _listed(common["directions"]))):  # now in the rows
            inherited -= {"directions"}
    if "objective" in given and given["objective"].value in (
        "lm",
        "sft",
    ):  # so `--set loss=dpo` reaches only the others
        inherited -= {"loss", "target_margin"}
    if command == "train" and not {*given, *common} & {"valid_corpus", "valid_metric"}:
        inherited -= ONLY_TO_TRANSLATE  # or a change of them would have it trained again
    settings = {key: setting for key, setting in common.items() if key in inherited}
    return settings | {key: given[key] for key in given if key not in _OWN_KEYS and (key in own or key in inherited)}


def _read_copies(name: str, own: Assignments, recipe: RecipeFile, earlier: _Copies, out: Path) -> list[Stage]:
    """One for each choice among the stage's own axes and those of the stages that it reads."""
    if not re.fullmatch(r"\w[\w+-]*", name) or name in ("common", "files"):
        raise UserError(f"[stages.{name}]: a name holds letters, digits, '_', '+' and '-', and is not a section's")
    given = {key: own[key].value for key in _OWN_KEYS if key in own}
    for key, value in given.items():
        if not isinstance(value, _OWN_KEYS[key]):
            raise UserError(f"{own[key].where}: {key!r} must be a {_OWN_KEYS[key].__name__}, not {value!r}")
    where = next(iter(own.values())).where if own else f"[stages.{name}]"
    if (command := given.get("command", "")) not in STAGE_COMMANDS:
        hint = "" if "command" in given else did_you_mean(name, earlier)
        raise UserError(f"{where}: 'command' must be one of {', '.join(STAGE_COMMANDS)}{hint}")

    copies, kind, axes = [], VERBS[command].options, recipe.axes
    for named in own_choices(own, axes):
        settings = _settings(command, own, variant_options(named, axes), recipe.common)
        keys = (key for key in settings if key in kind.model_fields and _names_files(kind, key))
        read = [
            str(path)[1:].partition("/")[0] for key in keys for path in _listed(settings[key]) if str(path)[:1] == "@"
        ]
        sources = [
            [copy.choice for copy in earlier[source]] for source in read if source in earlier.keys() & recipe.stages
        ]
        for axis in named.keys() - {axis for choices in sources for choice in choices for axis in choice}:
            if not any(table.keys() & kind.model_fields for table in axes[axis].variants.values()):
                raise UserError(f"{own[EACH].where}: {command} has no use for {axis!r}, so its copies would be alike")
        for choice in with_inherited(named, sources):
            copy, system = copy_name(name, choice, axes), own.get("system", Assignment(name, where, out))
            stage = Stage(
                copy, command, out.absolute() / copy, row_name(system, choice, axes), bool(given.get("baseline"))
            )
            stage.choice = choice
            copies.append(_with_options(stage, settings, recipe, earlier, where + f", as {copy}" * bool(choice)))
    return copies


def _with_options(stage: Stage, settings: Assignments, recipe: RecipeFile, earlier: _Copies, where: str) -> Stage:
    for key, setting in settings.items():
        if key == "out":
            raise UserError(f"{setting.where}: a stage's folder follows from its name; leave out 'out'")
        if key == "dry_run":
            raise UserError(f"{setting.where}: a stage must write its output; for a plan, use `cpl run --dry-run`")
        stage.values |= checked_table(stage.kind, {key: setting.value}, setting.where)
    for key, setting in settings.items():
        if _names_files(stage.kind, key):
            paths = [_resolve(stage, key, setting._replace(value=value), recipe, earlier) for value in _listed(setting)]
            stage.values[key] = paths if isinstance(setting.value, list) else paths[0]
    try:
        stage.options()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return stage


def _check_axes(recipe: RecipeFile) -> None:
    """Each option of a variant must reach a stage."""
    for name, axis in recipe.axes.items():
        users = [own["command"].value for own in recipe.stages.values() if name in own_choices(own, recipe.axes)[0]]
        if not users:
            raise UserError(f"{axis.where}: no stage has {name!r} in its {EACH!r}")
        known = {key for command in users for key in VERBS[command].options.model_fields} - {"baseline"}
        for key, setting in (item for table in axis.variants.values() for item in table.items()):
            if key not in known:
                raise UserError(
                    f"{setting.where}: no stage that names {name!r} takes {key!r}{did_you_mean(key, known)}"
                )


def read_stages(recipe: RecipeFile, out: Path, only: list[str]) -> list[Stage]:
    """All stages are checked. Those returned are `only` and what they need, if any are named."""
    known = {key for command in STAGE_COMMANDS for key in VERBS[command].options.model_fields} - {"baseline"}
    for key, setting in recipe.common.items():
        if key not in known:
            raise UserError(f"{setting.where}: unknown key {key!r}{did_you_mean(key, known)}")
    tables = recipe.common, *recipe.stages.values(), *recipe.variants.values()
    used = {str(item)[1:] for table in tables for setting in table.values() for item in _listed(setting)}
    for key, setting in recipe.files.items():
        if key not in used and setting.value and not setting.where.startswith(str(SHIPPED)):
            raise UserError(f"{setting.where}: no stage uses the file {key!r}{did_you_mean(key, used)}")

    stages: list[Stage] = []
    named: _Copies = {}
    rows: dict[str, object] = {}
    for name, own in recipe.stages.items():
        copies = _read_copies(name, own, recipe, named, out)
        for stage in copies:
            if stage.choice and (stage.name in named or stage.name in recipe.stages):
                raise UserError(f"[stages.{name}]: the name of its copy {stage.name!r} is taken")
            row = name, {**stage.choice, SEED: None}
            if stage.command == "eval" and rows.setdefault(stage.system, row) != row:
                raise UserError(f"two eval stages have the system name {stage.system!r}")
            named[stage.name] = [stage]
        named[name], stages = copies, stages + copies
    _check_axes(recipe)
    if unknown := sorted(set(only) - named.keys()):
        raise UserError(f"--only: no stage is named {unknown[0]!r}{did_you_mean(unknown[0], named)}")
    wanted = {stage.name for name in only or named for stage in named[name]}
    for stage in reversed(stages):
        wanted |= stage.needs if stage.name in wanted else set()
    return [stage for stage in stages if stage.name in wanted]
