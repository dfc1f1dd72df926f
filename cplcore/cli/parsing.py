"""Reading a command's options from flags and TOML files. The flags and their help are made from `options.py`."""

import argparse
import inspect
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import ValidationError

from cplcore import __version__
from cplcore.cli.options import SUBCOMMANDS, Subcommand
from cplcore.runtime.errors import UserError, did_you_mean, flag
from cplcore.runtime.text import read_toml
from cplcore.settings import Settings


def parse_arguments(arguments: list[str]) -> tuple[str, Any]:
    """Return the command's name, and its validated options."""
    parser = _Parser(prog="cpl", description="Cross-Preference Learning for translation.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="verb", required=True)
    for name, command in SUBCOMMANDS.items():
        about, usage = command.options.__doc__, f"cpl {name} {command.positional or ''}".rstrip() + " [options]"
        subparser = subparsers.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False)
        _add_flags(subparser, command)
    given = {key: value for key, value in vars(parser.parse_args(arguments)).items() if value not in (None, [])}
    name, config = given.pop("verb"), given.pop("config", None)
    command = SUBCOMMANDS[name]
    if command.positional == "data" and "data" not in given:
        # In `cpl corpus --ref a.de a.en`, the flag, which takes several files, has taken the corpus too.
        lists = [given[key] for key in ("ref", "docs") if len(given.get(key, ())) > 1]
        if len(lists) == 1 and len(lists[0]) == 2:
            given["data"] = lists[0].pop()
    from_file = checked_table(command.options, read_toml(config), str(config)) if config else {}
    options: Any = command.options.checked(from_file | given)
    if config and options.out and options.out.exists() and options.out.samefile(config):
        raise UserError(f"this would overwrite {config}, which is read for --config; choose another --out")
    return name, options


def checked_table(options: type[Settings], table: dict[str, Any], where: str) -> dict[str, Any]:
    """Return a TOML table as values for `options`. Keys may have dashes or underscores, and types must be exact."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    options.require_known(values, f"{where}: ")
    try:
        options.model_validate(values, strict=True)
    except ValidationError as error:
        for problem in error.errors():
            if problem["loc"] and problem["type"] != "missing":  # what is missing may yet come from a flag
                raise UserError(f"{where}: {problem['loc'][0]!r}: {problem['msg']}, not {problem['input']!r}") from None
    return values


class _Parser(argparse.ArgumentParser):
    option_names: Collection[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown flags here, since only a command's parser knows what they may have meant."""
        known, unknown = super().parse_known_args(args, namespace)
        if unknown:
            name = unknown[0].partition("=")[0][2:].replace("-", "_")
            hint = did_you_mean(name, self.option_names, flag) if unknown[0].startswith("--") else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return known, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _add_flags(parser: _Parser, command: Subcommand) -> None:
    parser.option_names = command.options.model_fields.keys() - {command.positional or ""}
    parser.add_argument("--config", type=Path, metavar="F.toml", help="read options from a file; flags win over it")
    for heading, names in _help_groups(command).items():
        group = parser.add_argument_group(heading)
        for name in names:
            field = command.options.model_fields[name]
            types = [field.annotation, *get_args(field.annotation)]
            default = ",".join(field.default) if isinstance(field.default, list) else field.default
            suffix = "" if field.is_required() or default in (None, "") else f" (default: {default})"
            keywords: dict[str, Any] = {"help": f"{field.description}{suffix}".replace("%", "%%")}
            if bool in types:
                keywords["action"] = argparse.BooleanOptionalAction
            elif get_origin(field.annotation) is list:
                keywords.update(nargs="+", action="extend")
            elif choices := [get_args(member) for member in types if get_origin(member) is Literal]:
                keywords["choices"] = choices[0]
            if name == command.positional:
                group.add_argument(name, nargs="*" if "nargs" in keywords else "?", default=None, help=keywords["help"])
            else:
                group.add_argument(flag(name), **keywords)


def _help_groups(command: Subcommand) -> dict[str, list[str]]:
    """Return the options by heading: the main ones, the others that the command declares, then each base class's."""
    main, declared = command.main_options.split(), inspect.get_annotations(command.options)
    groups = defaultdict(list, {"Most runs need": main, "Also": [name for name in declared if name not in main]})
    for base in command.options.__mro__[1:]:
        for name in inspect.get_annotations(base):
            if name in command.options.model_fields and not any(name in listed for listed in groups.values()):
                groups[str(base.__doc__)].append(name)
    return groups
