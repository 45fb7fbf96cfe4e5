"""A run's folder stays locked for as long as its run lives, and no longer."""

import os
import shutil
import subprocess
import sys

import pytest

import m4
from m4 import locks
from m4.errors import UsageError
from tests.runs import ROOT, vloom

TRY_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def is_locked(path):
    return subprocess.run([sys.executable, "-I", "-c", TRY_LOCK, path], capture_output=True).returncode != 0


def test_a_callback_that_copies_the_folder_leaves_it_locked(config, tmp_path, capsys):
    seen = []

    class Backup(m4.Callback):
        def on_step(self, run, metrics):
            shutil.copytree(run.folder, tmp_path / "copy")
            seen.extend([is_locked(run.folder / ".lock"), is_locked(tmp_path / "copy/.lock"), vloom("train", config)])

    m4.train(config, "train.steps=1", callbacks=[Backup()])
    assert seen == [True, False, 1] and f"Another run (process {os.getpid()} on " in capsys.readouterr().err
    assert not is_locked(tmp_path / "run/.lock")


def test_a_second_taker_is_refused_and_the_first_keeps_the_lock(tmp_path):
    with locks.exclusive(tmp_path / "out", str):
        with pytest.raises(UsageError, match="taken"), locks.exclusive(tmp_path / "out", lambda: "taken"):
            pass
        assert is_locked(tmp_path / "out")


ORPHAN = """
import os, pathlib, sys
from m4 import locks
with locks.exclusive(pathlib.Path(sys.argv[1]), str):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_worker_that_outlives_its_run_does_not_keep_the_lock(tmp_path):
    command = [sys.executable, "-c", ORPHAN, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as run:
        assert run.stdout.readline() == b"\n" and run.wait(60) == 0
        assert not is_locked(tmp_path / "lock")
