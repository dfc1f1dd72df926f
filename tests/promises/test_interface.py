"""A program written against the release keeps working: its names, arguments and flags are all still there."""

import json
from pathlib import Path

import pytest

from tests.promises.write_release_files import RELEASES, flags, signatures

RELEASE = json.loads((Path(__file__).parent / RELEASES[-1] / "interface.json").read_text())
REQUIRED = "<class 'inspect._empty'>"
NOT_IN_THE_MANUAL = {"cplcore.Model.corpus_of", "cplcore.Model.check_conditions"}


@pytest.mark.parametrize("name", [name for name in RELEASE["signatures"] if name not in NOT_IN_THE_MANUAL])
def test_every_call_still_binds_to_the_same_defaults(name):
    then, now = RELEASE["signatures"][name], signatures()[name]
    if name.startswith("cplcore.Translator.translate"):  # see CHANGELOG.md
        then = [[*argument[:2], "None"] if argument[0] == "condition" else argument for argument in then]
    positional = [argument for argument in then if argument[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert all(argument in now for argument in then)
    assert not [argument for argument in now if argument not in then and argument[2] == REQUIRED]


@pytest.mark.parametrize("verb", RELEASE["flags"])
def test_every_flag_still_takes_its_values(verb):
    now = flags()[verb]
    for flag, then in RELEASE["flags"][verb].items():
        assert now[flag]["values"] in (then["values"], {None: "+", "?": "*"}.get(then["values"], ...)), flag
        assert not now[flag]["choices"] or set() < set(then["choices"]) <= set(now[flag]["choices"]), flag
