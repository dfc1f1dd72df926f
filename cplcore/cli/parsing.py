"""Options from flags and TOML files, with errors that name the one at fault. Flags follow from `options.py`."""

import argparse
import inspect
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import ValidationError

from cplcore import __version__
from cplcore.cli.options import VERBS, Verb
from cplcore.runtime.errors import UserError, did_you_mean, flag
from cplcore.runtime.text import read_toml
from cplcore.settings import Settings


def checked_table(kind: type[Settings], table: dict[str, Any], where: str) -> dict[str, Any]:
    """A TOML table as values for `kind`. Keys may be written with dashes or underscores; types must be exact."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    kind.require_known(values, f"{where}: ")
    try:
        kind.model_validate(values, strict=True)
    except ValidationError as error:
        # What is missing may yet come from the command line.
        for problem in error.errors():
            if problem["loc"] and problem["type"] != "missing":
                raise UserError(f"{where}: {problem['loc'][0]!r}: {problem['msg']}, not {problem['input']!r}") from None
    return values


class _Parser(argparse.ArgumentParser):
    names: Collection[str] = ()  # of a verb's options

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A verb's parser gets no `parse_args`, and only it knows what an unknown flag may have meant."""
        known, unknown = super().parse_known_args(args, namespace)
        if unknown:
            name = unknown[0].partition("=")[0][2:].replace("-", "_")
            hint = did_you_mean(name, self.names, flag) if unknown[0].startswith("--") else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return known, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _groups(verb: Verb) -> dict[str, list[str]]:
    """Options by the heading of the settings that they come from. The verb's own stand together, after the first."""
    first, own = verb.first.split(), inspect.get_annotations(verb.options)
    groups = defaultdict(list, {"Most runs need": first, "Also": [name for name in own if name not in first]})
    for kind in verb.options.__mro__[1:]:
        for name in inspect.get_annotations(kind):
            if name in verb.options.model_fields and not any(name in listed for listed in groups.values()):
                groups[str(kind.__doc__)].append(name)
    return groups


def _add_options(parser: _Parser, verb: Verb) -> None:
    parser.names = verb.options.model_fields.keys() - {verb.positional or ""}
    parser.add_argument("--config", type=Path, metavar="F.toml", help="read options from a file; flags win over it")
    for heading, names in _groups(verb).items():
        group = parser.add_argument_group(heading)
        for name in names:
            field = verb.options.model_fields[name]
            types = [field.annotation, *get_args(field.annotation)]
            shown = ",".join(field.default) if isinstance(field.default, list) else field.default
            suffix = "" if field.is_required() or shown in (None, "") else f" (default: {shown})"
            settings: dict[str, Any] = {"help": f"{field.description}{suffix}".replace("%", "%%")}
            if bool in types:
                settings["action"] = argparse.BooleanOptionalAction
            elif get_origin(field.annotation) is list:
                settings.update(nargs="+", action="extend")
            elif choices := [get_args(member) for member in types if get_origin(member) is Literal]:
                settings["choices"] = choices[0]
            if name == verb.positional:
                group.add_argument(name, nargs="*" if "nargs" in settings else "?", default=None, help=settings["help"])
            else:
                group.add_argument(flag(name), **settings)


def parse_arguments(arguments: list[str]) -> tuple[str, Any]:
    """Return the command's name, and its validated options."""
    parser = _Parser(prog="cpl", description="Cross-Preference Learning for translation.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, verb in VERBS.items():
        about, usage = verb.options.__doc__, f"cpl {name} {verb.positional or ''}".rstrip() + " [options]"
        _add_options(verbs.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False), verb)
    given = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value not in (None, [])}
    command, config = given.pop("verb"), given.pop("config", None)
    verb = VERBS[command]
    # As in `cpl corpus --ref a.de a.en`: an option that takes several files has taken the corpus too.
    overfull = [name for name in ("ref", "docs") if verb.positional == "data" and len(given.get(name, ())) > 1]
    if "data" not in given and len(overfull) == 1 and len(given[overfull[0]]) == 2:
        given["data"] = given[overfull[0]].pop()
    from_file = checked_table(verb.options, read_toml(config), str(config)) if config else {}
    options: Any = verb.options.checked(from_file | given)
    if config and options.out and options.out.exists() and options.out.samefile(config):
        raise UserError(f"this would overwrite {config}, which is read for --config; choose another --out")
    return command, options
