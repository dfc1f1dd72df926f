"""What `translate --out` does to whatever has that name already."""

import os
import stat
from functools import partial

import pytest

from cplcore.runtime.files import write_lines
from cplcore.runtime.journal import Journal
from cplcore.runtime.ranks import Ranks


@pytest.fixture
def translate(cpl, tiny, tmp_path):
    (tmp_path / "book.en").write_text("One.\nTwo.\n")
    options = {"model": tiny(), "data": tmp_path / "book.en", "src_lang": "en", "tgt_lang": "fr"}
    return partial(cpl, "translate", **options, max_new_tokens=2)


@pytest.fixture
def expected(translate, tmp_path):
    translate(out=tmp_path / "new.txt")
    return (tmp_path / "new.txt").read_bytes()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_persons_translation_survives_and_a_second_run_adds_nothing(translate, expected, tmp_path):
    book = tmp_path / "book.fr"
    for number, text in enumerate(["Un.\nDeux.\n", "Un !\nDeux !\n"], 1):
        book.write_text(text)
        assert f"is now in {book}.old{number}" in translate(out=book).err
        assert "is now in" not in translate(out=book).err and book.read_bytes() == expected
    assert [path.read_text() for path in sorted(tmp_path.glob("*.old*"))] == ["Un.\nDeux.\n", "Un !\nDeux !\n"]


@pytest.mark.parametrize("kind", ["symbolic", "dangling", "hard"])
def test_a_link_is_written_through(translate, expected, tmp_path, kind):
    link, target = tmp_path / "link", tmp_path / "target"
    if kind != "dangling":
        target.write_text("mine\n")
    (link.hardlink_to if kind == "hard" else link.symlink_to)(target)
    translate(out=link)
    assert target.read_bytes() == expected and link.samefile(target)
    assert [path.read_text() for path in tmp_path.glob("*.old*")] == ["mine\n"] * (kind != "dangling")


def test_a_private_file_stays_private_with_its_journal_and_its_old_text(translate, expected, tmp_path, monkeypatch):
    (book := tmp_path / "book.fr").write_text("mine\n")
    book.chmod(0o600)
    modes = []
    monkeypatch.setattr(Journal, "_keep", lambda journal, *_: modes.append(mode(journal.folder)))
    translate(out=book)
    assert book.read_bytes() == expected and set(modes) == {0o700}
    assert mode(book) == mode(tmp_path / "book.fr.old1") == 0o600 and not list(tmp_path.glob(".*"))


def test_a_pipe_gets_the_text(translate, expected, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        translate(out=pipe)
        assert reader.read() == expected and pipe.is_fifo()


def test_a_descriptor_that_the_shell_opened_is_added_to(translate, expected, tmp_path):
    (tmp_path / "all").write_text("first\n")
    with (tmp_path / "all").open("a") as file:
        translate(out=f"/dev/fd/{file.fileno()}")
    assert (tmp_path / "all").read_bytes() == b"first\n" + expected


def test_a_replaced_file_or_folder_keeps_its_mode(tmp_path):
    folder, file = tmp_path / "adapter", tmp_path / "adapter/weights"
    write_lines(file, ["old"])
    file.chmod(0o640)
    folder.chmod(0o750)
    write_lines(file, ["newer"])
    assert mode(file) == 0o640
    with Ranks().atomic_folder(folder) as new:
        write_lines(new / file.name, ["newest"])
    assert (mode(folder), mode(file), file.read_text()) == (0o750, 0o640, "newest\n")
