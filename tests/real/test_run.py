import os
import pty
import signal

import pytest

from tests.support import kind
from tests.waiting import wait_for

TYPES = {"one": kind(0.5, CPU=1)}
HOLD_A_WORKER = """
import ray, time
ray.init(logging_level="ERROR")
@ray.remote(num_cpus=1)
class Actor:
    def ping(self): pass
actor = Actor.remote()
ray.get(actor.ping.remote())
print("holding", flush=True)
time.sleep(600)
"""


def assert_no_trace(rig):
    rig.assert_nothing_left()
    assert not list((rig.home / "clusters").iterdir())


@pytest.mark.core_loop
def test_a_job_keeps_its_arguments_directory_output_and_exit_code(rig):
    (rig.directory / "helper.py").write_text("def double(n): return 2 * n\n")
    (rig.directory / "job.py").write_text(
        "import sys, ray, helper\n"
        "ray.init(logging_level='ERROR')\n"
        "print(ray.get(ray.remote(helper.double).remote(21)), sys.argv[1:], flush=True)\n"
        "sys.stdout.buffer.write(b'\\xff no newline')\n"
        "sys.exit(7)\n"
    )
    arguments = ["a b", "$HOME", "it's", "--help", ""]
    run = rig.start("run", rig.write(TYPES), "--", "python", "job.py", *arguments, text=False)
    out, err = run.communicate()
    assert run.returncode == 7, err
    assert out == f"42 {arguments}\n".encode() + b"\xff no newline"
    assert b"launch     one-" in err
    assert b"total cost" in err
    assert b"\x1b" not in err
    assert_no_trace(rig)


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_signal_takes_the_cluster_down(rig, number):
    run = rig.start("run", rig.write(TYPES), "--", "python", "-c", HOLD_A_WORKER)
    assert run.stdout.readline() == "holding\n"
    run.send_signal(number)
    run.communicate()
    if number == signal.SIGKILL:
        wait_for(lambda: not rig.processes(), explain=rig.processes)
    else:
        assert run.returncode == 128 + number
    assert_no_trace(rig)


@pytest.mark.slow
def test_ctrl_c_while_the_head_starts_leaves_nothing(rig):
    run = rig.start("run", rig.write(TYPES), "--", "true")
    wait_for(lambda: any(process.name() == "gcs_server" for process in rig.processes()))
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert_no_trace(rig)


def test_a_head_that_cannot_start_is_explained(rig):
    head = {"head": {"resources": {"object_store_memory": 10**14}}}
    run = rig.start("run", rig.write(head | TYPES), "--", "true")
    _, err = run.communicate()
    assert run.returncode == 125
    assert "The head of test failed to start" in err
    assert "object store" in err
    assert_no_trace(rig)


@pytest.mark.slow
def test_a_lost_head_ends_the_job_as_an_infrastructure_failure(rig):
    run = rig.start("run", rig.write(TYPES), "--", "python", "-c", HOLD_A_WORKER)
    assert run.stdout.readline() == "holding\n"
    next(process for process in rig.processes() if process.name() == "gcs_server").kill()
    _, err = run.communicate()
    assert run.returncode == 125, err
    assert_no_trace(rig)


@pytest.mark.slow
def test_a_terminal_gets_a_live_line_and_a_closed_pipe_ends_the_job(rig):
    ours, theirs = pty.openpty()
    rig.environment["TERM"] = "xterm"
    chatter = "while echo more; do sleep 0.1; done"
    run = rig.start("run", rig.write(TYPES), "--", "sh", "-c", chatter, stderr=theirs)
    os.close(theirs)
    seen = b""
    while b"no workers" not in seen:
        seen += os.read(ours, 4096)
    assert b"\r\x1b[2K" in seen
    run.stdout.close()
    assert run.wait() == 141
    os.close(ours)
    assert_no_trace(rig)
