import gc
import weakref

import oracle
import problems
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import curv
from curv._budget import Budget
from curv._planning import Demand, Splitter
from curv._planning.additive import is_additive
from curv._workload import Workload


@given(st.integers(2, 200), st.integers(3, 300), st.integers(1, 300))
def test_a_batch_is_split_in_order_into_the_fewest_equal_pieces_that_fit(size, fitting, preferred):
    x = torch.arange(size).double()[:, None]
    with Workload(nn.Linear(1, 1).double(), F.mse_loss) as workload:
        splitter = Splitter(workload, Budget(100 + 10 * fitting, workload.device), width=1)
        pieces = splitter.pieces(workload.batch((x, x)), Demand(held=100, each=10), preferred)
    sizes, most = [piece.size for piece in pieces], min(fitting, max(preferred, 2))
    assert torch.equal(torch.cat([piece.inputs for piece in pieces]), x)
    assert min(sizes) >= 2 and max(sizes) <= min(min(sizes) + 1, max(most, 3))
    assert (len(sizes) - 1) * most < size


def centred(z, y):
    return (y - y.mean()) * z[:, 0]


LOSSES = {
    "mean": (True, lambda model, z, y: F.mse_loss(z[:, 0], y)),
    "sum": (True, lambda model, z, y: (z[:, 0] - y).square().sum()),
    "one for each": (True, lambda model, z, y: (z[:, 0] - y).square()),
    "masked mean": (True, lambda model, z, y: (z[:, 0].square() * (y > 0)).sum() / (y > 0).sum()),
    "mean and penalty": (True, lambda model, z, y: z.square().mean() + model[0].bias.square().sum()),
    "sum and penalty": (False, lambda model, z, y: z.square().sum() + 1e-9 * model[0].bias.square().sum()),
    "centred advantages": (False, lambda model, z, y: centred(z, y).mean()),
    "the same, with a loss of zero": (False, lambda model, z, y: centred((z - z.detach()).exp(), y).mean()),
    "coupled": (False, lambda model, z, y: (z - z.mean(0)).square().mean()),
    "a fixed divisor beside a count": (False, lambda model, z, y: z.square().sum() / (len(y) + 1)),
    "tied to the size": (False, lambda model, z, y: z.view(8, 2).square().mean()),
}


def additive(model, loss, dtype=torch.float64):
    y = torch.tensor([3.0, -1, 1, 2, 0, 1, 2, 3], dtype=dtype)
    with Workload(model.to(dtype), loss) as workload:
        return is_additive(workload, Budget(None, workload.device), workload.batch((torch.randn(8, 3).to(y), y)))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_only_a_loss_whose_pieces_add_up_may_be_split(name, dropout):
    model, (expected, loss) = nn.Sequential(nn.Linear(3, 9), nn.Dropout(dropout), nn.Linear(9, 2)), LOSSES[name]
    assert additive(model, lambda z, y: loss(model, z, y)) == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_batch_norm_prevents_splitting_only_in_training_mode(dtype, dropout):
    model = nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.Dropout(dropout), nn.Linear(9, 1), nn.Flatten(0))
    model[1].eval()
    assert additive(model, F.mse_loss, dtype)
    nn.init.zeros_(model[3].weight)
    assert not additive(model.train(), F.mse_loss, dtype)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_centred_advantages_prevent_splitting_when_rewards_are_rare(dropout):
    model, rewards = nn.Sequential(nn.Linear(3, 9), nn.Dropout(dropout), nn.Linear(9, 2)), torch.eye(64)[37]
    with Workload(model, lambda z, y: centred(z, y).mean()) as workload:
        assert not is_additive(workload, Budget(None, workload.device), workload.batch((torch.randn(64, 3), rewards)))


def tokens():
    model = nn.Sequential(nn.Embedding(6, 8), nn.Tanh(), nn.Linear(8, 50), problems.ClassesFirst()).double()
    inputs = torch.randint(6, (21, 20))
    targets = inputs.masked_fill(torch.rand(21, 20) < torch.rand(21, 1), -100)
    targets[:7] = -100  # so that the first pieces have no loss
    return model, (inputs, targets)


def test_pieces_with_unequal_token_counts_give_the_gradients_of_the_whole_batch():
    (model, batch), sizes = tokens(), []
    expected = oracle.per_example_grads(model, batch, nn.CrossEntropyLoss())
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    assert_close(curv.per_example_grads(model, batch, nn.CrossEntropyLoss(), memory_limit=7e5), expected)
    assert max(sizes) < 8

    def penalised(logits, y):
        return F.cross_entropy(logits, y) + model[2].bias.square().sum()

    with pytest.raises(curv.CurvError, match=r"cannot be split.*penalty"):
        curv.per_example_grads(model, tuple(part.flip(0) for part in batch), penalised, memory_limit=1e6)


def test_the_cached_trial_does_not_keep_the_model_alive():
    model, batch = tokens()
    curv.per_example_sq_norms(model, batch, nn.CrossEntropyLoss(), check=False)
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None
