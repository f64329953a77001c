"""Studies on a real Ray cluster, which is kept to loopback."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from lightning_rl import InputError, study
from tests.runs import ROOT, as_background_job, assert_same_run, finish, table, wait_until
from tests.studies.plans import cell_processes, record, written

ON_A_NEW_CLUSTER = """
import logging, sys, ray
from lightning_rl.cli.main import main
ray.init("local", logging_level=logging.ERROR, log_to_driver=False)
sys.exit(main())
"""


@pytest.fixture
def on_loopback(tmp_path, monkeypatch):
    """Switches off Ray's requests to the outside, and blocks any that Python still makes."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)  # a proxy on loopback would carry a request out
    for name in ("home", "records"):
        (tmp_path / name).mkdir()
    # Without this file, Ray asks the metadata addresses of three clouds which one it is in.
    (tmp_path / "home/ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    # With a TPU, it would ask Google's metadata address about that.
    resources = {"CPU": 1, "GPU": 0, "TPU": 0, "object_store_memory": 80 * 2**20}
    with tempfile.TemporaryDirectory() as short:  # the path of a Unix socket must be short
        yield {
            "HOME": str(tmp_path / "home"),
            "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise it routes a socket to 8.8.8.8 to find its own address, and listens there.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": short,
            "LOOPBACK_RECORDS": str(tmp_path / "records"),
            "PYTHONPATH": os.pathsep.join(
                [str(ROOT / "tests/studies/loopback"), os.environ["PYTHONPATH"]]
            ),
        }


def refused():
    return [line for path in Path("records").iterdir() for line in path.read_text().splitlines()]


def outside(hosts):
    addresses = map(ipaddress.ip_address, hosts)
    return {str(a) for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback}


class Cluster:
    """Watches the processes below one, whose C++ parts raise no audit events."""

    def __init__(self, process):
        self.process, self.root = process, psutil.Process(process.pid)
        self.hosts, self.names = set(), {}

    def wait_until(self, condition):
        wait_until(lambda: self._look() or condition(), self.process)

    def _look(self):
        for member in [self.root, *self.root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                if sockets := member.net_connections():
                    self.names[member.pid] = Path(member.exe()).name
                self.hosts |= {end.ip for one in sockets for end in (one.laddr, one.raddr) if end}


def test_the_guard_refuses_and_records_all_but_loopback(on_loopback):
    # These are only the events. No socket is made, and no name is looked up.
    events = [
        ("socket.connect", None, ("127.0.0.1", 1)),
        ("socket.connect", None, "/a/unix/socket"),
        ("socket.getaddrinfo", "localhost", 1),
        ("socket.connect", None, ("192.0.2.1", 80)),
        ("socket.sendto", None, ("2001:db8::1", 53, 0, 0)),
        ("socket.bind", None, ("0.0.0.0", 1)),
        ("socket.getaddrinfo", "made-up.invalid", 80),
    ]
    script = (
        f"import sys\nfor event in {events}:\n"
        "  try: sys.audit(*event); print('allowed')\n"
        "  except PermissionError: print('refused')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | on_loopback)
    assert printed.split() == [b"allowed"] * 3 + [b"refused"] * 4
    hosts = ["192.0.2.1", "2001:db8::1", "0.0.0.0", "made-up.invalid"]
    assert [line.split()[1] for line in refused()] == hosts
    assert outside(["127.0.0.1", "::1", "::ffff:127.0.0.1", *hosts[:3]]) == set(hosts[:3])


def test_no_cluster_is_started_on_this_machine(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that a fault here cannot start one
    written()
    with pytest.raises(InputError, match="use --jobs"):
        study("study.yaml", "out", ray="local")


@pytest.mark.slow
def test_a_lost_workers_cell_resumes_ctrl_c_saves_and_ray_stays_on_loopback(on_loopback):
    trainer = {"max_steps": 10**7, "val_check_interval": 10**7, "compile": False}
    endless = {"set": {"trainer": {**trainer, "log_every_n_steps": 100}}}
    words = written(variants={"short": None, "endless": endless})
    study("study.yaml", "here", index=0)
    process = subprocess.Popen(
        [sys.executable, "-c", ON_A_NEW_CLUSTER, "study", *words, "ray", "--ray", "auto"],
        env={**os.environ, **on_loopback},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
        preexec_fn=as_background_job,
    )
    cluster, episodes = Cluster(process), Path("ray/endless/seed_0/episodes.csv")
    try:
        cluster.wait_until(Path("ray/short/seed_0/last.ckpt").exists)
        (cell,) = cell_processes()
        cell.parent().kill()
        cluster.wait_until(lambda: episodes.exists() and len(table(episodes)) > 1)
        assert not record(episodes.parent).get("saved_step")
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in finish(process, 130)
    finally:
        process.terminate()
    launches = record("ray/short/seed_0")["launches"]
    assert len(launches) == 2 and launches[1]["from_step"] > 0
    assert_same_run("here/short/seed_0", "ray/short/seed_0")
    stopped = record(episodes.parent)
    assert stopped["status"] == "stopped" and stopped["saved_step"] == stopped["step"] > 0
    assert not cell_processes()

    assert not refused()
    assert cluster.hosts and not outside(cluster.hosts)
    unguarded = {n for pid, n in cluster.names.items() if not Path(f"records/{pid}").exists()}
    assert unguarded == {"gcs_server", "raylet"}
