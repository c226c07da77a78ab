"""The driver of the sanitizers, with a stand-in for the tool and a GPU that is always nearly full."""

import os
from pathlib import Path

import pytest

from tests import sanitize

# As its manual says, the tool reports an error in its status only if the program has succeeded.
TOOL = """#!/bin/sh
echo started >> starts
rm -f bad_access
while [ "${{1#/}}" = "$1" ]; do shift; done
"$@" || exit {}
if [ -e bad_access ]; then exit 9; fi
"""
TESTS = """
import os, pathlib, pytest, torch
torch.cuda.mem_get_info = lambda: (0, 0)
def test_not_on_the_gpu(): assert False
@pytest.mark.gpu
def test_first(): {}
@pytest.mark.gpu
def test_second(): {}
"""
BAD_ACCESS = "pathlib.Path('bad_access').touch()"


@pytest.mark.parametrize(
    ("bodies", "passes_status_on", "clean", "passed", "starts"),
    [
        (("pass", "pass"), True, True, 2, 2),
        (("pass", "pass"), False, True, 2, 2),
        (("pass", "assert False"), True, False, 1, 2),
        (("pass", "assert False"), False, False, 1, 2),
        (("pass", "pytest.skip('no GPU')"), False, False, 1, 2),
        (("pass", "os._exit(0)"), True, False, 1, 2),
        (("pass", BAD_ACCESS), True, False, 2, 2),
        ((BAD_ACCESS, "pass"), True, False, 1, 1),
    ],
)
def test_a_new_process_takes_over_and_no_trouble_passes(
    bodies, passes_status_on, clean, passed, starts, tmp_path, monkeypatch
):
    (tmp_path / "compute-sanitizer").write_text(TOOL.format("$?" if passes_status_on else 0))
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "test_kernels.py").write_text(TESTS.format(*bodies))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    assert sanitize.run("memcheck", ["test_kernels.py"], ["kns=magi"]) == (clean, passed)
    assert (tmp_path / "starts").read_text().count("started") == starts
