"""Batches whose examples come in groups of different lengths, and data that is more than one batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curv
from curv._errors import InputError, InteractionError


def network():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).double()


def source(*shape):
    return torch.randn(*shape, 5, dtype=torch.float64), torch.randint(3, shape)


def mean_loss(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def gradient_rows(model, losses):
    rows = (torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for loss in losses)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def rows_of_added_means(model, sources):
    total = sum(len(x) for x, _ in sources)
    losses = [mean_loss(model, x[[i]], y[[i]]) * total / len(x) for x, y in sources for i in range(len(x))]
    return gradient_rows(model, losses)


def found_rows(*args, **options):
    return torch.cat([rows.flatten(1) for rows in curv.per_example_grads(*args, **options).values()], 1)


FORMS = {
    "pairs": (tuple, lambda batch: batch),
    "lists": (lambda sources: [list(each) for each in sources], lambda batch: batch),
    "dict": (lambda sources: dict(enumerate(sources)), dict.values),
    "flat": (lambda sources: sum(sources, ()), lambda batch: zip(batch[::2], batch[1::2], strict=True)),
    "by field": (lambda sources: tuple(zip(*sources, strict=True)), lambda batch: zip(*batch, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shapes", [[(12,), (4,)], [(4,), (11,)], [(6, 3), (2, 3)], [(5, 4), (2, 7), (9, 2)]])
def test_each_example_of_each_source_has_its_gradient(form, shapes):
    model, sources, (pack, unpack) = network(), [source(*shape) for shape in shapes], FORMS[form]

    def step(batch):
        return sum(mean_loss(model, x, y) for x, y in reversed([*unpack(batch)]))

    found = found_rows(model, pack(sources), training_step=step)
    torch.testing.assert_close(found, rows_of_added_means(model, sources))


@pytest.mark.parametrize("one_mean", [False, True])
def test_sources_that_are_concatenated(one_mean):
    model, sources = network(), (source(12), source(4))

    def step(batch):
        (xa, ya), (xb, yb) = batch
        logits = model(torch.cat([xa, xb]))
        if one_mean:
            return F.cross_entropy(logits, torch.cat([ya, yb]))
        return F.cross_entropy(logits[: len(xa)], ya) + F.cross_entropy(logits[len(xa) :], yb)

    joined = [tuple(map(torch.cat, zip(*sources, strict=True)))]
    expected = rows_of_added_means(model, joined if one_mean else sources)
    torch.testing.assert_close(found_rows(model, sources, training_step=step), expected)


def test_sources_under_a_loss_function():
    class Both(nn.Sequential):
        def forward(self, a, b):
            return super().forward(a), super().forward(b)

    model, sources = network(), (source(4), source(12))
    batch = tuple(zip(*sources, strict=True))
    found = found_rows(Both(*model), batch, lambda outputs, targets: sum(map(F.cross_entropy, outputs, targets)))
    torch.testing.assert_close(found, rows_of_added_means(model, sources))


def test_analyze_counts_all_sources():
    model, sources = network(), (source(12), source(4))
    report = curv.analyze(model, sources, training_step=lambda batch: sum(mean_loss(model, *each) for each in batch))
    rows = rows_of_added_means(model, sources)
    assert report.examples == 16
    assert report.total["sigma_l2"] == pytest.approx(torch.linalg.eigvalsh(rows.T.cov(correction=0))[-1].item())


def test_an_interaction_within_a_source_is_refused():
    model = network()

    def step(batch):
        (xa, ya), (xb, yb) = batch
        return mean_loss(model, xa, ya) + mean_loss(model, xb - xb.mean(0), yb)

    with pytest.raises(InteractionError, match="examples interact"):
        curv.per_example_sq_norms(model, (source(12), source(4)), training_step=step)


def test_a_list_of_sequences_has_one_example_for_each():
    model, sequences = network(), [source(length) for length in (3, 7, 2, 5, 3)]
    batch = tuple(map(list, zip(*sequences, strict=True)))

    def step(batch):
        return sum(mean_loss(model, x, y) for x, y in zip(*batch, strict=True)) / len(batch[0])

    expected = gradient_rows(model, [mean_loss(model, x, y) for x, y in sequences])
    torch.testing.assert_close(found_rows(model, batch, training_step=step), expected)


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("batch_size", [3, 6, 12])
@pytest.mark.parametrize("wrap", [lambda loader: loader, list, tuple, iter], ids=["loader", "list", "tuple", "iter"])
def test_the_per_example_calls_say_that_they_take_one_batch(wrap, batch_size, by_step):
    model, loader = network(), DataLoader(TensorDataset(*source(12)), batch_size)
    options = {"training_step": lambda batch: mean_loss(model, *batch)} if by_step else {"loss": F.cross_entropy}
    with pytest.raises(InputError, match=r"take one batch.*for batch in loader"):
        curv.per_example_sq_norms(model, wrap(loader), **options)


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize(
    "mixing", [None, lambda x: x - x.mean(0), lambda x: x / x.detach().abs().max()], ids=["none", "mean", "detached"]
)
def test_packed_examples_must_not_interact_before_the_first_layer(mixing, dropout):
    model, (nodes, _), y = network(), source(11), torch.tensor([0, 2, 1, 1])
    graphs = torch.tensor([0] * 5 + [1] * 2 + [2] * 3 + [3])

    def losses(batch):
        nodes, graphs, y = batch
        outputs = model(F.dropout(mixing(nodes) if mixing else nodes, dropout))
        return F.cross_entropy(outputs.new_zeros(4, 3).index_add(0, graphs, outputs), y, reduction="none")

    options = {"batch": (nodes, graphs, y), "training_step": lambda batch: losses(batch).mean()}
    if mixing:
        with pytest.raises(InteractionError, match="packed input"):
            found_rows(model, **options)
    else:
        torch.testing.assert_close(found_rows(model, **options), gradient_rows(model, losses(options["batch"])))


def test_a_step_that_returns_a_loss_for_each_example_of_both_sources():
    model, sources = network(), (source(12), source(4))

    def step(batch):
        return torch.cat([F.cross_entropy(model(x), y, reduction="none") for x, y in batch])

    torch.testing.assert_close(found_rows(model, sources, training_step=step), gradient_rows(model, step(sources)))


def test_critical_batch_counts_a_source_that_only_a_coupled_term_uses():
    model, data = network(), [(*source(4), source(12)[0]) for _ in range(5)]

    def step(batch):
        x, y, unlabelled = batch
        return mean_loss(model, x, y) + (model(x).mean(0) - model(unlabelled).mean(0)).square().sum()

    assert curv.critical_batch(model, data, training_step=step).examples == 5 * 16


def test_a_list_of_two_sources_is_one_batch_if_the_step_takes_it_so():
    def both(batch):
        (xa, ya), (xb, yb) = batch
        return mean_loss(model, xa, ya) + mean_loss(model, xb, yb)

    model, data = network(), [list(source(12)), list(source(4))]
    for step in (both, lambda batch: mean_loss(model, *batch)):
        assert curv.analyze(model, data, training_step=step).examples == 16


@pytest.mark.parametrize("call", [curv.analyze, curv.critical_batch])
@pytest.mark.parametrize(("usual", "last", "size"), [((8, 8), (8, 5), 8), ((8, 5), (5, 5), 13)])
def test_pairs_and_single_examples_are_not_mixed_between_batches(call, usual, last, size):
    model, data = network(), [tuple(map(source, lengths)) for lengths in (usual, usual, usual, last)]
    options = {"training_step": lambda batch: sum(mean_loss(model, *each) for each in batch)}
    with pytest.raises(InputError, match="drop_last"):
        call(model, data, **options)
    assert call(model, data[:-1], **options).examples == 3 * size


@pytest.mark.parametrize("concatenated", [False, True])
def test_equal_sources_beside_another_are_refused_until_they_are_joined(concatenated):
    model, sources = network(), (source(8), source(8), source(4))

    def joined(batch):
        return tuple(map(torch.cat, zip(*batch, strict=True)))

    def step(batch):
        return sum(mean_loss(model, *each) for each in ([joined(batch)] if concatenated else batch))

    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    for call, options in (curv.analyze, {}), (curv.critical_batch, {}), (curv.tune, {"optimizer": sgd}):
        with pytest.raises(InputError, match="Concatenate the two"):
            call(model, [sources] * 5, training_step=step, **options)
    assert curv.curvature(model, sources, training_step=step, kind="hessian").top_eigenvalues()[0] > 0
    remedy = joined(sources[:2]), sources[2]
    expected = rows_of_added_means(model, [joined(sources)] if concatenated else remedy)
    torch.testing.assert_close(found_rows(model, remedy, training_step=step), expected)


def test_two_views_beside_another_source_are_one_source():
    def step(batch):
        (x, y), weak, strong = batch
        return mean_loss(model, x, y) + mean_loss(model, strong, model(weak).argmax(1))

    model = network()
    assert len(found_rows(model, (source(4), source(8)[0], source(8)[0]), training_step=step)) == 12


def test_two_sources_of_one_length_are_pairs_with_the_mean_of_their_gradients():
    model, sources = network(), (source(6), source(6))
    found = found_rows(model, sources, training_step=lambda batch: sum(mean_loss(model, *each) for each in batch))
    torch.testing.assert_close(found, rows_of_added_means(model, sources).unflatten(0, (2, 6)).mean(0))


def test_negatives_for_each_query_are_no_second_source():
    model, batch = network(), (source(6)[0], source(6)[0], source(24)[0])

    def terms(batch):
        queries, positives, negatives = map(model, batch)
        against = (queries[:, None] * negatives.view(len(queries), 4, -1)).sum(2)
        return F.softplus(-(queries * positives).sum(1)), F.softplus(against)

    found = found_rows(model, batch, training_step=lambda batch: sum(term.mean() for term in terms(batch)))
    positive, negative = terms(batch)
    torch.testing.assert_close(found, gradient_rows(model, positive + negative.mean(1)))


@pytest.mark.parametrize("mixing", [None, lambda x: x - x.detach().mean(0), lambda x: x / x.detach().abs().max()])
def test_packed_integers_must_not_interact_through_a_detached_value(mixing):
    model = nn.Sequential(nn.Embedding(9, 5), network()).double()
    batch = torch.randint(9, (11,)), torch.tensor([0] * 5 + [1] * 2 + [2] * 3 + [3]), torch.tensor([0, 2, 1, 1])

    def losses(batch):
        tokens, graphs, y = batch
        outputs = model[1](mixing(model[0](tokens)) if mixing else model[0](tokens))
        return F.cross_entropy(outputs.new_zeros(4, 3).index_add(0, graphs, outputs), y, reduction="none")

    if mixing:
        with pytest.raises(InteractionError, match="packed input"):
            found_rows(model, batch, training_step=lambda batch: losses(batch).mean())
    else:
        found = found_rows(model, batch, training_step=lambda batch: losses(batch).mean())
        torch.testing.assert_close(found, gradient_rows(model, losses(batch)))


def test_a_loss_that_einsum_adds_up():
    model, (x, y) = network().append(nn.LogSoftmax(1)), source(6)

    def step(batch):
        return -torch.einsum("nc,nc->", model(batch[0]), F.one_hot(batch[1], 3).double()) / len(batch[1])

    expected = gradient_rows(model, F.nll_loss(model(x), y, reduction="none"))
    torch.testing.assert_close(found_rows(model, (x, y), training_step=step), expected)


def test_views_whose_losses_are_added_for_each_example_are_one_source():
    def step(batch):
        views = sum(F.cross_entropy(model(x), y, reduction="none") for x, y in batch[:2])
        return views.mean() + mean_loss(model, *batch[2])

    model, sources = network(), (source(8), source(8), source(4))
    rows = found_rows(model, sources, training_step=step)
    assert len(rows) == 12
    torch.testing.assert_close(rows.mean(0), gradient_rows(model, [step(sources)])[0])
