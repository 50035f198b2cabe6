"""The device keeps the rules that make the other tests here worth running. They are CUDA's."""

import pickle
import threading

import pytest
import torch

from curv._distributed import pickled_for_cpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3).add_(x),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.gather(0, torch.zeros(1, dtype=torch.long)),
        lambda x: x.numpy(),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_mixing_devices_is_refused(device, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|subclass"):
        mistake(torch.ones(3, device=device))


def test_scalars_and_indices_may_come_from_the_cpu(device):
    assert (torch.arange(3, device=device) * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]


def test_the_random_state_is_the_devices_own(device):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first, second = torch.rand(3, device=device), torch.rand(3, device=device)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(torch.rand(3, device=device), first)


def test_backward_runs_on_another_thread(device):
    threads, x = [], torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_what_ranks_gather_arrives_on_the_cpu_and_windows_stay_views(device):
    values = torch.arange(1000.0, device=device, requires_grad=True)
    sent = {"whole": values, "windows": values[7:].unfold(0, 500, 1), "column": values.view(10, 100)[:, 3]}
    sent["empty"] = values[:0]
    message = pickled_for_cpu(sent)
    assert len(message) < 3 * values.nbytes
    for name, tensor in pickle.loads(message).items():
        assert tensor.is_cpu
        assert torch.equal(tensor, sent[name].cpu())
