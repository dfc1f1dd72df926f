"""What the manual names exists: pages, headings, files, flags and make targets."""

import re

import pytest

from cplcore.cli.options import SUBCOMMANDS
from cplcore.runtime.errors import flag
from tests.manual.pages import PAGES, prose
from tests.support.commands import ROOT

OTHER_PROGRAMS_FLAGS = {
    "--no-deps",
    "--paired-bs",
    "--served-model-name",
    "--nodes",
    "--nproc-per-node",
    "--torch-backend",
}


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = ((ROOT / page).parent / target).resolve() if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"]({page})" in prose("README.md") for page in PAGES[1:])


@pytest.mark.parametrize("page", PAGES)
def test_flags_and_make_targets_exist(page):
    options = {name for command in SUBCOMMANDS.values() for name in command.options.model_fields}
    known = {"--help", "--config", *map(flag, options), *(flag(f"no_{name}") for name in options)}
    for path in ROOT.glob("benchmarks/**/*.py") if page in ("docs/benchmarks.md", "docs/learning.md") else ():
        known |= set(re.findall(r'add(?:_argument)?\(\s*"(--[\w-]+)"', path.read_text()))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", prose(page))) <= known | OTHER_PROGRAMS_FLAGS

    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(" ".join(re.findall(r"`make ([\w -]+)`", prose(page))).split()) <= set(targets)
