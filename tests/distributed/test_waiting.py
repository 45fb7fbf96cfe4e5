"""Ranks wait for one that is slow, and not for one that is stuck."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import m4
from m4.parallel import launch as launching
from m4.parallel import ranks
from tests.forks import command, launch
from tests.hub.stand_in import Handler, Repo
from tests.runs import metrics

TIMEOUT = 2


def slowly(step):
    end = time.monotonic() + 1.4 * TIMEOUT
    while time.monotonic() < end:
        step()
        time.sleep(0.05)
    return "done"


def write(path):
    return slowly(lambda: path.write_bytes(bytes(2000)))


def receive():
    """As a download does, before its first chunk is whole."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        sender = server.accept()[0]
        return slowly(lambda: (sender.send(bytes(2000)), client.recv(2000)))


def write_in_a_worker(path):
    worker = multiprocessing.get_context("fork").Process(target=write, args=(path,))
    worker.start()
    worker.join()
    return "done"


def wait_for_the_writer(path):
    """As ranks do that want the same entry of the data cache."""
    if ranks.is_main():
        return write(path)
    return slowly(lambda: None) if ranks.rank() == 1 else "done"


def joined():
    # They start at different moments.
    dist.init_process_group("gloo")
    dist.barrier()
    return ranks.with_host_group(timedelta(seconds=TIMEOUT))


def slow_work(folder):
    with joined():
        assert ranks.on_main(receive) == "done"
        assert ranks.on_main(lambda: write_in_a_worker(folder / "fetched")) == "done"
        assert ranks.on_each(lambda: wait_for_the_writer(folder / "index")) == ["done"] * 3
        with ranks.waited_for():
            # A callback may exchange values in the midst of its work.
            assert ranks.gather(write(folder / "copy") if ranks.rank() == 2 else None) == [None, None, "done"]
            assert ranks.summed([ranks.rank(), 1]).tolist() == [3, 3]
        with pytest.raises(FileNotFoundError):
            ranks.on_main(lambda: (time.sleep(TIMEOUT / 4), (folder / "absent").read_bytes()))
    dist.barrier()


def test_the_others_wait_while_a_rank_moves_on(tmp_path):
    code, output = launch(slow_work, tmp_path, ranks=3, log=tmp_path / "log", timeout=90)
    assert code == 0, output


def spin():
    while True:
        sum(range(1000))


def poll_the_store(store):
    while True:
        store.check(["a key that nobody sets" * 20])
        time.sleep(0.01)


def stuck_work(how):
    dist.init_process_group("gloo")
    dist.barrier()
    with launching.joined(timedelta(seconds=TIMEOUT), even_alone=False):
        if how == "spinning" and not ranks.is_main():
            # As NCCL's monitor does. The first rank serves the store, which is no progress of its work.
            store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
            threading.Thread(target=poll_the_store, args=(store,), daemon=True).start()
        ranks.on_main({"spinning": spin, "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP)}[how])


@pytest.mark.parametrize(("how", "reason"), [("spinning", "next to nothing"), ("frozen", "Timed out")])
def test_a_stuck_rank_ends_the_job(tmp_path, how, reason):
    code, output = launch(stuck_work, how, ranks=2, log=tmp_path / "log", timeout=90)
    assert code and "Rank 1 has lost another" in output and reason in output.splitlines()[-1], output


RUNS_TIMEOUT = 12


class SlowBackup(m4.Callback):
    def on_step(self, run, metrics):
        for _ in range(15 * RUNS_TIMEOUT if run.is_main else 0):
            (run.folder.parent / "backup").write_bytes(bytes(2000))
            time.sleep(0.1)


@pytest.mark.slow
def test_a_run_outlasts_a_slow_download_and_a_slow_callback(hub, backbones, config, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(backbones.language()).iterdir()}
    hub.repos["me/lm"] = Repo(False, {"1" * 40: files}, {"main": "1" * 40})
    weights, took = files["model.safetensors"], []

    def do_get(handler):
        stream = handler.wfile

        def trickle(content):
            pieces = 15 * RUNS_TIMEOUT if content == weights else 1
            for index in range(pieces):
                stream.write(content[index * len(content) // pieces : (index + 1) * len(content) // pieces])
                time.sleep(0.1 * (pieces > 1))
            took.append(0.1 * pieces)

        handler.wfile = SimpleNamespace(write=trickle)
        handler.answer()
        handler.wfile = stream

    monkeypatch.setattr(Handler, "do_GET", do_get)
    words = "model.language_model_name=me/lm", "train.steps=1", f"train.timeout_minutes={RUNS_TIMEOUT / 60}"
    backup = f"train.callbacks=[{__name__}:SlowBackup]"
    code, output = launch(command, "train", config, *words, backup, ranks=2, log=tmp_path / "log", timeout=200)
    assert code == 0 and len(metrics(tmp_path / "run")) == 1 and max(took) > RUNS_TIMEOUT, output
