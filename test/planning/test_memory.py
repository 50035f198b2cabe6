import json
import subprocess
import sys

import peak_memory
import pytest
import torch

from curv._budget import Budget

CAPPED = """
import resource, psutil, torch, curv

model, loss = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Linear(4096, 10)), torch.nn.CrossEntropyLoss()
batch = torch.randn(2000, 4096), torch.arange(2000) % 10
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for work in (
    lambda: curv.per_example_grads(model, (batch[0][:20], batch[1][:20]), loss),
    lambda: curv.analyze(model, batch, loss, method="exact"),
    lambda: curv.curvature(model, batch, loss, kind="kron"),
):
    try:
        work()
    except curv.CurvError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_work_that_exceeds_an_address_space_cap_is_refused():
    lines = subprocess.check_output([sys.executable, "-c", CAPPED], text=True).splitlines()
    assert ["`memory_limit`" in line for line in lines] == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_the_real_peak_stays_under_the_limit():
    cases = ["images.variance", "images.grads", "images.rollout_snr", "text.gram", "text.sq_norms", "text.ggn"]
    cases += ["wide_kernel.sq_norms", "long_text.sq_norms"]
    output = subprocess.check_output([sys.executable, peak_memory.__file__, "0.375", *cases], text=True)
    results = list(map(json.loads, output.splitlines()))
    assert [result["case"] for result in results] == cases
    assert [result for result in results if result["refused"] or result["peak"] > result["limit"]] == []


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("own", "root", "limit", "usage", "cached", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", "inactive_file", "max"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", 2**63),
    ],
)
def test_the_default_is_half_of_what_a_cgroup_has_left(
    own, root, limit, usage, cached, unlimited, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(f"3:cpu:/\n{own}\n")
    for group, most in (("job", 9000), ("job/step", unlimited)):
        (folder := tmp_path / root / group).mkdir(parents=True)
        for name, text in ((limit, most), (usage, 7000), ("memory.stat", f"anon 6000\n{cached} 1000")):
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr("curv._budget._CGROUPS", tmp_path)
    monkeypatch.setattr("curv._budget._OWN_CGROUPS", tmp_path / "own")
    assert Budget(None, torch.device("cpu")).limit == 1500
