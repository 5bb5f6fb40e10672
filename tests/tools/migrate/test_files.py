"""The command on real files: encodings, folders, notebooks, and files that it must leave alone."""

import errno
import importlib.util
import io
import json
import os
import subprocess
import sys

import pytest

from devshim._cli.migrate import main

pytestmark = pytest.mark.needs("nbformat")

BEFORE = "import torch\nx = y.cuda()\n"
AFTER = "import torch\nimport devshim\nx = devshim.to_device(y)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def notebook(*sources):
    cells = [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": [], "execution_count": None}
        for source in sources
    ]
    cells.insert(0, {"cell_type": "markdown", "source": "x.cuda() ü", "metadata": {}})
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {"mine": 1}, "cells": cells})


def test_the_diff_is_what_write_does_and_the_code_never_runs(folder, capsys):
    source = f"open('ran', 'x')\n\f\n{BEFORE}z = 1".encode()
    (folder / "a.py").write_bytes(source)
    (folder / "b.py").write_bytes(source)
    assert main(["a.py"]) == 0
    assert (folder / "a.py").read_bytes() == source
    out, err = capsys.readouterr()
    assert "Pass --write" in err and "`devshim verify a.py`" in err and "Every rank will print" in err.splitlines()[-1]
    subprocess.run(["git", "apply", "-p0"], input=out, text=True, check=True)
    assert main(["b.py", "--write"]) == 0
    assert (folder / "a.py").read_bytes() == (folder / "b.py").read_bytes() != source
    assert sorted(os.listdir()) == ["a.py", "b.py"]


@pytest.mark.parametrize(
    ("start", "encoding", "newline"),
    [("", "utf-8", "\r\n"), ("", "utf-8", "\r"), ("", "utf-8-sig", "\n"), ("# coding: latin-1\n", "latin-1", "\n")],
)
def test_encoding_line_endings_and_mode_stay(folder, start, encoding, newline):
    def encoded(code):
        return f"{start}{code}if x:\n\tname = 'é'  \n".replace("\n", newline).encode(encoding)

    script = folder / "a.py"
    script.write_bytes(encoded(BEFORE))
    script.chmod(0o751)
    (folder / "link.py").symlink_to(script)
    assert main(["--write", "link.py", "a.py"]) == 0
    assert script.read_bytes() == encoded(AFTER)
    assert script.stat().st_mode & 0o777 == 0o751 and (folder / "link.py").is_symlink()


def test_bad_files_are_named_and_the_others_are_done(folder, capsys):
    bad = {
        "syntax.py": b"x.cuda()\nprint 'old'\n",
        "binary.py": b"\xff\x00",
        "deep.py": b"x = " + b"(" * 5000 + b")" * 5000,
        "huge.py": b"x.cuda()\n" * 200_000,
        "text.ipynb": b"not JSON",
        "list.ipynb": b"[]",
        "cell.ipynb": notebook("x.cuda()", "a = 1\ndef (").encode(),
    }
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    for name in ("src/good.py", ".hidden/a.py", "env/pyvenv.cfg", "env/a.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(BEFORE)

    assert main(["--write", ".", "missing.py"]) == 1
    err = capsys.readouterr().err
    assert {line.split(":")[0] for line in err.splitlines() if "left alone" in line} == {*bad, "missing.py"}
    assert "syntax.py:2:" in err and "cell.ipynb:2: left alone: cell 3" in err and "limit is 1,000,000" in err
    assert {name: (folder / name).read_bytes() for name in bad} == bad
    assert [(folder / name).read_text() for name in ("src/good.py", ".hidden/a.py", "env/a.py")] == [
        AFTER,
        BEFORE,
        BEFORE,
    ]


def test_notes_have_the_line_numbers_of_the_file_on_disk(folder, capsys):
    script = folder / "a.py"
    script.write_text(
        "import torch\n"
        "torch.cuda.set_device(\n    0)\n"
        "torch.cuda.Stream()\n"
        "torch.save(\n    torch.cuda.Stream(), path)\n"
        "x = (y\n     .float()  # why\n     .cuda(), torch.cuda.Stream())\n"
        "torch.cuda.Stream()\n"
    )
    for options in ([], ["--write"]):
        main(["a.py", *options])
        noted = [int(line.split(":")[1]) for line in capsys.readouterr().err.splitlines() if line.startswith("a.py:")]
        lines = enumerate(script.read_text().splitlines(), 1)
        assert noted == [number for number, line in lines if "Stream" in line]


def test_a_terminal_that_lacks_a_character(folder, monkeypatch):
    (folder / "a.py").write_bytes(f"{BEFORE}# é\n".encode())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["--write", "a.py"]) == 0
    assert (folder / "a.py").read_bytes() == f"{AFTER}# é\n".encode()


def test_a_failed_write_leaves_the_file_whole(folder, monkeypatch, capsys):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (folder / "a.py").write_text(BEFORE)
    monkeypatch.setattr(os, "fsync", full_disk)
    assert main(["--write", "a.py"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert os.listdir() == ["a.py"] and (folder / "a.py").read_text() == BEFORE


def test_a_notebook_with_magics(folder, capsys):
    shell = "!echo it's x.cuda() \\\n  --more (\n%matplotlib inline\nfiles = !ls\n"
    untouched = ["%%bash\nx.cuda()", "pip install torch", "s = '''\n%d x.cuda()\n'''\nr = (7\n% 2)\nth.zeros?", ""]
    before = [
        f"{shell}import torch as th",
        "%%time\nif x:\n    !ls\n    %time y = x.cuda()\n\nth.cuda.Stream()\n# end\n",
    ]
    after = [f"{before[0]}\nimport devshim", before[1].replace("x.cuda()", "devshim.to_device(x)")]
    (folder / "a.ipynb").write_text(notebook(*before, *untouched))

    assert main(["--write", "a.ipynb"]) == 0
    out, err = capsys.readouterr()
    assert "+++ a.ipynb (cell 3)" in out and err.startswith("a.ipynb:6: cell 3: torch.cuda.Stream was left")
    written = (folder / "a.ipynb").read_bytes()
    ported = json.loads(written)
    assert ["".join(cell["source"]) for cell in ported["cells"]] == ["x.cuda() ü", *after, *untouched]
    assert ported["metadata"] == {"mine": 1}
    assert main(["--write", "a.ipynb"]) == 0
    assert capsys.readouterr().out == "" and (folder / "a.ipynb").read_bytes() == written


def test_a_missing_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["a.py"]) == 1
    assert "pip install 'devshim[migrate]'" in capsys.readouterr().err
