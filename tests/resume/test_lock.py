import fcntl
import json
import socket
import time

import pytest

from lit_difrl.errors import UserError
from lit_difrl.runs import lock
from lit_difrl.runs.lock import lock_folder
from tests.resume.faults import Pause, option
from tests.runs import assert_same_run


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


def as_another_nodes(path):
    return path.read_text().replace(f"host={socket.gethostname()}", "host=another-node")


def test_a_second_fit_in_a_live_folder_is_refused(killed, unbroken, tmp_path):
    gate = tmp_path / "go"
    with killed.start("fit", "--ckpt_path=last", option(Pause, until=str(gate))) as job:
        job.wait_until(lambda: "Resuming" in job.output)
        assert f"Another fit (process {job.pid} on" in killed.refused("fit", "--ckpt_path=last")
        gate.touch()
        assert job.wait() == 0, job.output
    assert_same_run(killed, killed.folder, unbroken.folder)


@pytest.mark.parametrize("still_locked", [False, True])
def test_a_dead_nodes_lock_is_taken_over(tmp_path, short_waits, still_locked):
    path = tmp_path / lock.NAME
    dead = lock_folder(tmp_path)
    left = as_another_nodes(path)
    dead.release()
    path.write_text(left)
    with path.open() as file:
        if still_locked:  # as a file server that has not yet noticed the crash would have it
            fcntl.flock(file, fcntl.LOCK_EX)
        taken = lock_folder(tmp_path)
    assert taken.owner.hostname.startswith(socket.gethostname())
    taken.release()
    assert not path.exists()


def test_the_lock_of_a_killed_job_of_the_first_release_is_taken_over(tmp_path):
    (tmp_path / lock.NAME).write_text(json.dumps({"host": "a", "pid": 1, "time": time.time()}))
    lock_folder(tmp_path).release()
    assert not list(tmp_path.iterdir())


def test_a_live_job_on_another_node_is_heard_without_shared_locks(tmp_path, short_waits):
    live, path = lock_folder(tmp_path), tmp_path / lock.NAME
    path.write_text(as_another_nodes(path))
    try:
        with pytest.raises(UserError, match="Another fit"):
            lock_folder(tmp_path)
    finally:
        live.release()
