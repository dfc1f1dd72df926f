"""A recipe as checked stages: each a `cpl` command with its options, and its output in a folder of its name."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from cplcore.cli.download import is_url
from cplcore.cli.options import VERBS
from cplcore.cli.parsing import checked_table
from cplcore.cli.recipes.recipe_file import SHIPPED, Assignment, Assignments, RecipeFile
from cplcore.corpus.languages import language_code
from cplcore.evaluation.settings import MBR_OPTIONS
from cplcore.runtime.errors import UserError, did_you_mean
from cplcore.runtime.settings import File, Settings
from cplcore.training.settings import ONLY_TO_TRANSLATE

STAGE_COMMANDS = ("corpus", "train", "sample", "rounds", "eval", "export")
_OWN_KEYS = {"command": str, "system": str, "baseline": bool}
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


def _names_files(kind: type[Settings], key: str) -> bool:
    annotation = kind.model_fields[key].annotation
    return key in ("data", *_FOLDER_OR_HUB_NAME) or annotation is Path or File in get_args(annotation)


def _resolve(stage: Stage, key: str, setting: Assignment, recipe: RecipeFile, earlier: list[str]) -> str:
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
        if (source := name[1:].partition("/")[0]) not in earlier:
            raise UserError(f"{where}: no earlier stage is named {source!r}{did_you_mean(source, earlier)}")
        stage.needs.add(source)
        path = stage.folder.parent / name[1:]
    elif not path.exists():
        if key in _FOLDER_OR_HUB_NAME:
            return name
        raise UserError(f"{where}: no such file: {path}")
    stage.inputs.append(str(path.absolute()))
    return stage.inputs[-1]


def _read_stage(name: str, own: Assignments, recipe: RecipeFile, earlier: list[str], out: Path) -> Stage:
    if not re.fullmatch(r"\w[\w+-]*", name) or name in ("common", "files"):
        raise UserError(f"[stages.{name}]: a name holds letters, digits, '_', '+' and '-', and is not a section's")
    given = {key: own[key].value for key in _OWN_KEYS if key in own}
    for key, value in given.items():
        if not isinstance(value, _OWN_KEYS[key]):
            raise UserError(f"{own[key].where}: {key!r} must be a {_OWN_KEYS[key].__name__}, not {value!r}")
    where = next(iter(own.values())).where if own else f"[stages.{name}]"
    if given.get("command") not in STAGE_COMMANDS:
        hint = "" if "command" in given else did_you_mean(name, earlier)
        raise UserError(f"{where}: 'command' must be one of {', '.join(STAGE_COMMANDS)}{hint}")
    stage = Stage(name, given["command"], out.absolute() / name, given.get("system", name), bool(given.get("baseline")))

    inherited = set(stage.kind.model_fields)
    if own.keys() & {"candidates", "hyp"}:  # these work from files, with no model
        inherited -= {"data", "add_reference", "add_outputs", "beams", *MBR_OPTIONS, *_FOLDER_OR_HUB_NAME}
    if "objective" in own and own["objective"].value in ("lm", "sft"):  # so `--set loss=dpo` reaches the others alone
        inherited -= {"loss", "target_margin"}
    if stage.command == "train" and not {*own, *recipe.common} & {"valid_corpus", "valid_metric"}:
        inherited -= ONLY_TO_TRANSLATE  # or a change of them would have it trained again
    settings = {key: setting for key, setting in recipe.common.items() if key in inherited}
    settings |= {key: setting for key, setting in own.items() if key not in _OWN_KEYS}
    for key, setting in settings.items():
        if key == "out":
            raise UserError(f"{setting.where}: a stage's folder follows from its name; leave out 'out'")
        if key == "dry_run":
            raise UserError(f"{setting.where}: a stage must write its output; for a plan, use `cpl run --dry-run`")
        stage.values |= checked_table(stage.kind, {key: setting.value}, setting.where)
    for key, setting in settings.items():
        if _names_files(stage.kind, key):
            listed = setting.value if isinstance(setting.value, list) else [setting.value]
            paths = [_resolve(stage, key, setting._replace(value=value), recipe, earlier) for value in listed]
            stage.values[key] = paths if isinstance(setting.value, list) else paths[0]
    try:
        stage.options()
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    return stage


def read_stages(recipe: RecipeFile, out: Path, only: list[str]) -> list[Stage]:
    """All stages are checked. Those returned are `only` and what they need, if any are named."""
    known = {key for command in STAGE_COMMANDS for key in VERBS[command].options.model_fields} - {"baseline"}
    for key, setting in recipe.common.items():
        if key not in known:
            raise UserError(f"{setting.where}: unknown key {key!r}{did_you_mean(key, known)}")
    values = [setting.value for table in (recipe.common, *recipe.stages.values()) for setting in table.values()]
    used = {str(item)[1:] for value in values for item in (value if isinstance(value, list) else [value])}
    for key, setting in recipe.files.items():
        if key not in used and setting.value and not setting.where.startswith(str(SHIPPED)):
            raise UserError(f"{setting.where}: no stage uses the file {key!r}{did_you_mean(key, used)}")

    stages: dict[str, Stage] = {}
    for name, own in recipe.stages.items():
        stages[name] = _read_stage(name, own, recipe, list(stages), out)
    systems = [stage.system for stage in stages.values() if stage.command == "eval"]
    if twice := [system for system in systems if systems.count(system) > 1]:
        raise UserError(f"two eval stages have the system name {twice[0]!r}")
    wanted = set(only or stages)
    if unknown := sorted(wanted - stages.keys()):
        raise UserError(f"--only: no stage is named {unknown[0]!r}{did_you_mean(unknown[0], stages)}")
    for stage in reversed(stages.values()):
        wanted |= stage.needs if stage.name in wanted else set()
    return [stage for stage in stages.values() if stage.name in wanted]
