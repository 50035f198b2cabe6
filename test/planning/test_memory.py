import subprocess
import sys

import pytest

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
