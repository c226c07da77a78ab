"""The driver of the sanitizers, with a stand-in for the tool and a GPU that is always nearly full."""

import os
from pathlib import Path

import pytest

from tests import sanitize

TOOL = """#!/bin/sh
echo started >> starts
while [ "${1#/}" = "$1" ]; do shift; done
"$@"
status=$?
if [ -e bad_access ]; then exit 9; fi
exit $status
"""
TESTS = """
import pathlib, pytest, torch
torch.cuda.mem_get_info = lambda: (0, 0)
def test_not_on_the_gpu(): assert False
@pytest.mark.gpu
def test_first(): pass
@pytest.mark.gpu
def test_second(): {}
"""


@pytest.mark.parametrize(
    ("second", "result"),
    [
        ("pass", (0, 2)),
        ("assert False", (1, 1)),
        ("pytest.skip('no GPU')", (1, 1)),
        ("pathlib.Path('bad_access').touch()", (9, 2)),
    ],
)
def test_a_new_process_takes_over_and_no_trouble_passes(second, result, tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(TOOL)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "test_kernels.py").write_text(TESTS.format(second))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    assert sanitize.run("memcheck", ["test_kernels.py"], ["kns=magi"]) == result
    assert (tmp_path / "starts").read_text().count("started") == 2
