import pytest

from lightning_rl import machine

VERSION_2 = {
    "membership": "0::/job/step",
    "job/cpu.max": "150000 100000",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": "5000",
    "job/memory.current": "3000",
    "job/memory.stat": "anon 2000\ninactive_file 1000",
}
VERSION_1 = {
    "membership": "4:memory:/elsewhere\n3:cpu,cpuacct:/",
    "cpu/cpu.cfs_quota_us": "100000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "5000",
    "memory/memory.usage_in_bytes": "2000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_container_limits_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.available_memory()) == (1, 3000)
