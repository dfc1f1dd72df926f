"""Errors that say how to go on."""

import shlex
import tomllib

import pytest
from packaging.requirements import Requirement

from cplcore import Model, Translator, UserError, train
from cplcore.cli.options import SUBCOMMANDS
from cplcore.runtime.errors import OUR_NAME_FOR, missing_extra
from tests.support.commands import ROOT


def test_each_name_from_elsewhere_leads_to_an_option_and_is_none_itself():
    options = {name for command in SUBCOMMANDS.values() for name in command.options.model_fields}
    assert set(OUR_NAME_FOR.values()) <= options and options.isdisjoint(OUR_NAME_FOR)


def test_python_answers_with_our_name(tiny):
    for theirs, ours in {"learning_rate": "lr", "output_dir": "out", "r": "lora_rank"}.items():
        with pytest.raises(UserError, match=f"did you mean '{ours}'"):
            train(Model(tiny()), [], objective="sft", **{theirs: 1})
    with pytest.raises(UserError, match="did you mean 'beams'"):
        Translator(tiny(), num_beams=4)


def test_flags_config_files_and_recipes_answer_with_our_name(cpl, tmp_path):
    for given in ("--learning-rate 1", "--learning_rate=1"):
        assert "did you mean '--lr'" in cpl.fails("train", *given.split())
    assert "did you mean '--batch-size'" in cpl.fails("train", "--batch_size", 1)
    (config := tmp_path / "train.toml").write_text("num_train_epochs = 1")
    assert "did you mean 'epochs'" in cpl.fails("train", config=config)
    for change in ("learning_rate=1", "sft.learning_rate=1"):
        assert "did you mean 'lr'" in cpl.fails("run", "demo", set=change, out=tmp_path / "out")


def command_for(extra):
    return shlex.split(str(missing_extra("it", extra, "no module")).partition("run: ")[2])


@pytest.mark.parametrize("extra", ["comet", "judge", "excel", "wandb"])
def test_a_missing_extra_is_installed_by_the_names_of_its_packages(extra):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    pip, install, *packages = command_for(extra)
    assert (pip, install) == ("pip", "install") and set(map(Requirement, packages)) == set(map(Requirement, listed))


def test_a_clone_that_is_not_installed_names_its_folder(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: [])
    assert command_for("comet") == ["pip", "install", "-e", f"{ROOT}[comet]"]
