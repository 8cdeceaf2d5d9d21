"""mafqi replaces or deletes only files that it wrote, and names the cause of a failed write."""

import errno
import os
from pathlib import Path

import pytest
from run_tools import assert_input_error, train_short

import mafqi
from mafqi.cli import main
from mafqi.runs.files import check_replaceable, remove_own_file, replace_own_file


def write_output(path, text):
    with replace_own_file(path) as temporary:
        temporary.write_text(text)


def test_an_own_file_is_replaced_and_removed():
    path = Path("figures/a b.png")
    for text in ("first", "second"):
        write_output(path, text)
        assert path.read_text() == text
    remove_own_file(path)
    assert not path.exists()


@pytest.mark.parametrize("origin", ["user", "edited", "copied", "symlink"])
def test_any_other_file_is_kept(origin):
    path = Path("out.csv")
    write_output(path if origin == "edited" else Path("other.csv"), "mine" if origin != "edited" else "old")
    if origin == "symlink":
        path.symlink_to("other.csv")
    path.write_text("mine" if origin != "user" else "mine\n")
    before = path.read_text()
    for action in (check_replaceable, lambda path: write_output(path, "new")):
        with pytest.raises(mafqi.InputError, match=r"out\.csv exists"):
            action(path)
    remove_own_file(path)
    assert path.read_text() == before


def test_a_failed_write_keeps_the_old_output_replaceable():
    path = Path("out.csv")
    write_output(path, "first")
    with pytest.raises(RuntimeError), replace_own_file(path):
        raise RuntimeError
    assert path.read_text() == "first" and not list(Path().glob(".*.tmp"))
    write_output(path, "second")


def test_evaluate_replaces_only_its_own_plot(capsys):
    train_short(steps=40, env="matrix-v0")
    command = ["evaluate", "run", "--episodes", "2", "--plot"]
    Path("mine.png").write_text("mine")
    assert "mine.png exists" in assert_input_error(capsys, *command, "mine.png")
    assert Path("mine.png").read_text() == "mine"
    assert main([*command, "new.png"]) == main([*command, "new.png"]) == 0


def test_a_resume_deletes_only_its_own_temporary_files():
    train_short(steps=40)
    for name in (".notes.tmp", f".mafqi-{'0' * 16}.tmp"):
        Path("run", name).touch()
    mafqi.resume("run", steps=80, quiet=True)
    assert [path.name for path in Path("run").glob(".*.tmp")] == [".notes.tmp"]


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_a_read_only_directory_gets_a_message_about_permissions(code, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    train_short(steps=40)
    monkeypatch.setattr(Path, "touch", fail)  # chmod has no effect on root
    message = assert_input_error(capsys, "train", "--resume", "run", "--steps", "80", "--quiet")
    assert "permissions" in message and "space" not in message
