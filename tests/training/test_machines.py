"""Two machines, as two network namespaces with a cable between them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import QUICK_SAC, assert_same_run, finish, table, wait_until

pytestmark = pytest.mark.slow
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(*words):
    return subprocess.run(["ip", *words], capture_output=True, check=False).returncode == 0


@pytest.fixture
def machines():
    names = [f"lightning_rl_{os.getpid()}_{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if not (shutil.which("ip") and ip("netns", "add", name)):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, "netns", "delete", name)
        ends = [("cable", "netns", name) for name in names]
        assert ip("link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            assert ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("cable", "lo"))
        yield names


def fit(machines, folder):
    shared = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    words = [*QUICK_SAC, "--trainer.max_steps=900", "--trainer.num_nodes=2", f"--run_dir={folder}"]
    return [
        subprocess.Popen(
            ["ip", "netns", "exec", name, sys.executable, "-m", "lightning_rl", "fit", *words],
            env={**os.environ, **shared, "NODE_RANK": str(node)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, name in enumerate(machines)
    ]


def test_a_run_on_two_machines_stops_together_and_resumes_exactly(machines):
    assert "cpu x 2" in "".join(map(finish, fit(machines, "whole")))
    first, second = fit(machines, "parts")
    wait_until(Path("parts/last.ckpt").exists, first)
    second.send_signal(signal.SIGTERM)
    finish(first, 143), finish(second, 143)
    assert len(table("parts/evaluations.csv")) < len(table("whole/evaluations.csv"))
    assert "Resuming at step" in "".join(map(finish, fit(machines, "parts")))
    assert_same_run("whole", "parts")
