import math
import re
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import oracle
import problems
import pytest
import ranks
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from torch import nn

import curv


def ratio_terms(vectors, dataset_size):
    n, variance, share = len(vectors), vectors.var(0).sum(), 1 / (dataset_size or math.inf)
    return torch.stack([variance * (1 - share), vectors.mean(0).square().sum() - variance * (1 / n - share)])


def expected_values(model, batch, loss, names=None, dataset_size=None, scale=1):
    """(simple, noise), from dense matrices."""
    G = oracle.gradient_matrix(model, batch, loss, names) * scale
    head = len(G) // 2
    H = oracle.gauss_newton(model, tuple(part[:head] for part in batch), loss, names)
    values, vectors = torch.linalg.eigh((H * scale).T * scale)
    terms = [ratio_terms(z, dataset_size) for z in (G, G[head:] @ vectors * values.clamp(min=0).sqrt())]
    return [float(a / b) if b > 0 else math.inf for a, b in terms]


def values(sizes):
    return [sizes.simple.value, sizes.noise.value]


def numbers(sizes):
    parts = (sizes, *sizes.per_parameter.values())
    return [x for part in parts for e in (part.simple, part.noise) for x in (e.value, e.low, e.high)]


def classifier(n=40, loss="cross_entropy"):
    return problems.with_loss(problems.mlp([4, 5, 3], nn.Tanh).double(), problems.normal(n, 4) + 3, loss)


def sequences(n=40, classes=4, length=3):
    model = nn.Sequential(nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, classes), problems.ClassesFirst())
    inputs = torch.randint(6, (n, length))
    targets = (inputs % 2).masked_fill(torch.rand(n, length) < 0.3, -100)
    return model.double(), (inputs, targets), nn.CrossEntropyLoss()


def images(n=40):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Tanh(), nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 3))
    return model.double(), (problems.normal(n, 2, 4, 4) + 1, torch.randint(2, (n,))), nn.CrossEntropyLoss()


def trained(model, batch, loss):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for part in problems.cut(batch, 16):
        optimizer.zero_grad()
        loss(model(part[0]), part[1]).backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", problems.LOSSES)
def test_every_loss_in_uneven_batches_matches_the_oracle(name):
    model, batch, loss = classifier(loss=name)
    sizes = curv.critical_batch(model, problems.cut(batch, [19, 3, 1, 17]), loss, dataset_size=50)
    assert values(sizes) == pytest.approx(expected_values(model, batch, loss, dataset_size=50), rel=1e-8)


@pytest.mark.parametrize("problem", [classifier, sequences, images])
@pytest.mark.parametrize("adam", [False, True])
def test_each_parameter_matches_the_oracle(problem, adam):
    model, batch, loss = problem()
    optimizer = trained(model, batch, loss) if adam else torch.optim.SGD(model.parameters())
    scales = {name: torch.ones(p.numel()) for name, p in model.named_parameters()}
    if adam:
        moments = {name: optimizer.state[p]["exp_avg_sq"].flatten() for name, p in model.named_parameters()}
        scales = {name: ((v / (1 - 0.999**3)).sqrt() + 1e-8).rsqrt() for name, v in moments.items()}
    sizes = curv.critical_batch(model, problems.cut(batch, 7), loss, optimizer=optimizer)
    assert values(sizes) == pytest.approx(expected_values(model, batch, loss, scale=torch.cat([*scales.values()])))
    assert list(sizes.per_parameter) == list(scales)
    for name, found in sizes.per_parameter.items():
        assert values(found) == pytest.approx(expected_values(model, batch, loss, [name], scale=scales[name]))


def test_the_interval_is_fiellers_from_a_brute_force_jackknife():
    model, (x, y), loss = nn.Linear(3, 1, bias=False).double(), regression(1100, 3, 1)[1], nn.MSELoss()
    G, index = 2 * (model(x) - y).detach() * x, torch.arange(1100)
    sizes = curv.critical_batch(model, (x, y), loss, dataset_size=3000)

    def simple(kept):
        return ratio_terms(G[kept], 3000)

    def noise(kept):
        V = x[kept & (index < 256)]
        return ratio_terms(G[kept & (index >= 256)] @ V.T / len(V) ** 0.5, 3000)

    for found, terms, unseen in ((sizes.simple, simple, 1 - 1100 / 3000), (sizes.noise, noise, 1)):
        (a, b), replicates = terms(index >= 0), torch.stack([terms(index % 16 != k) for k in range(16)])

        def excess(r, a=a, b=b, replicates=replicates, unseen=unseen):
            variance = 15 * (replicates[:, 0] - r * replicates[:, 1]).var(correction=0) * unseen
            return float((a - r * b) ** 2 - stats.t.ppf(0.975, 15) ** 2 * variance)

        ends = [optimize.brentq(excess, *span) for span in ((0, a / b), (a / b, 1e6))]
        assert [found.value, found.low, found.high] == pytest.approx([float(a / b), *ends], rel=1e-8)


@settings(max_examples=8)
@given(st.integers(4, 70), st.integers(3, 40), st.sampled_from([4, 50]))
def test_batch_cuts_change_nothing_with_exact_or_sampled_roots(n, size, classes):
    torch.manual_seed(n)
    model, batch, loss = sequences(n, classes)
    whole, cut = (curv.critical_batch(model, data, loss) for data in (batch, iter(problems.cut(batch, size))))
    assert numbers(cut) == pytest.approx(numbers(whole), rel=1e-6, nan_ok=True)
    assert ("labels drawn" in str(whole)) == (classes == 50)


def test_sampled_roots_follow_the_seed_and_agree_with_the_exact_curvature(monkeypatch):
    model, batch, loss = sequences(800, classes=40)
    first, second = (curv.critical_batch(model, batch, loss, seed=seed, params="1.*") for seed in (0, 1))
    assert first.simple == second.simple and first.noise != second.noise
    monkeypatch.setattr("curv._critical.memory_plan.MAX_EXACT_ROWS", 1000)
    exact = curv.critical_batch(model, batch, loss, params="1.*").noise.value
    assert exact != first.noise.value
    assert first.noise.low < exact < first.noise.high < 2 * exact


def regression(n, width, noise):
    """x ~ N(0, C) and a weight that is off by e give ∇L = Ce and Σ = (eᵀCe + noise²) C + CeeᵀC, with H = C."""
    variances, error = torch.linspace(0.2, 2, width).double(), torch.ones(width).double() / width**0.5
    model = nn.Linear(width, 1, bias=False).double()
    model.weight.data = error[None].clone()
    gradient, residual = variances * error, variances @ error**2 + noise**2
    truth = [float(1 + residual * (h * variances).sum() / (h * gradient**2).sum()) for h in (1, variances)]
    return model, (problems.normal(n, width) * variances.sqrt(), noise * problems.normal(n, 1)), truth


def test_intervals_cover_the_closed_form_on_gaussian_regression():
    covered, widths = torch.zeros(2), []
    for _ in range(200):
        model, batch, truth = regression(1000, 10, 2)
        sizes = curv.critical_batch(model, batch, nn.MSELoss(), check=False)
        covered += torch.tensor([e.low <= t <= e.high for e, t in zip((sizes.simple, sizes.noise), truth, strict=True)])
        widths.append(sizes.noise.high / sizes.noise.low)
    assert (covered >= 0.9 * 200).all() and (covered < 200).all()
    assert torch.tensor(widths).median() < 2.5


def test_64_examples_do_not_resolve_several_hundred_and_the_advice_does():
    resolved = []
    for _ in range(20):
        model, batch, truth = regression(64, 20, 5)
        sizes = curv.critical_batch(model, batch, nn.MSELoss(), check=False)
        assert min(truth) > 200 and not sizes.simple.resolved and not sizes.noise.resolved
        assert sizes.simple.high == math.inf and 0 < sizes.simple.low < truth[0]
        more = int(re.search(r"about\s([\d,]+)\smore", str(sizes))[1].replace(",", ""))
        again = curv.critical_batch(model, regression(64 + more, 20, 5)[1], nn.MSELoss(), check=False)
        resolved.append(again.noise.resolved)
    assert sum(resolved) >= 10


def test_the_whole_training_set_makes_simple_exact():
    model, batch, loss = classifier()
    G = oracle.gradient_matrix(model, batch, loss)
    simple = curv.critical_batch(model, batch, loss, dataset_size=40).simple
    assert simple.low == simple.high == pytest.approx(float(G.var(0, correction=0).sum() / G.mean(0).square().sum()))


def wide(n=600):
    model = problems.mlp([300, 200, 3], nn.Tanh).double()
    return model, (problems.normal(n, 300) + 0.3, torch.randint(2, (n,))), nn.CrossEntropyLoss()


def test_a_tight_limit_sketches_the_interval_then_shrinks_the_root_then_refuses():
    model, batch, loss = wide()
    free, tight, tighter = (curv.critical_batch(model, batch, loss, memory_limit=m) for m in (None, 16e6, 6e6))
    assert "sketches" in str(tight) and "sketches" not in str(free)
    assert values(tight) == pytest.approx(values(free), rel=1e-9)
    assert tight.simple.high != free.simple.high
    assert tight.simple.high - tight.simple.low == pytest.approx(free.simple.high - free.simple.low, rel=0.1)
    assert tighter.curvature_examples < 256 and "not 256" in str(tighter)
    fewer = curv.critical_batch(model, batch, loss, curvature_examples=tighter.curvature_examples)
    assert values(tighter) == pytest.approx(values(fewer), rel=1e-9)
    with pytest.raises(curv.CurvError, match="memory_limit"):
        curv.critical_batch(model, batch, loss, memory_limit=1e6)


def test_a_model_tied_to_its_batch_size_is_never_split():
    model, batch, loss = wide(60)
    expected = values(curv.critical_batch(model, batch, loss))
    model.register_forward_hook(lambda module, inputs, output: output.view(60, 3))
    assert values(curv.critical_batch(model, batch, loss)) == pytest.approx(expected)
    with pytest.raises(curv.CurvError, match="does not let us split"):
        curv.critical_batch(model, batch, loss, memory_limit=6e6)


def test_float32_keeps_a_tiny_variance_beside_a_large_mean():
    model, batch = nn.Linear(4, 1), (1 + 1e-4 * torch.randn(64, 4), torch.full((64, 1), 50.0))
    sizes = curv.critical_batch(model, batch, nn.MSELoss())
    assert values(sizes) == pytest.approx(expected_values(model, batch, nn.MSELoss()), rel=0.01)


def test_a_loss_without_a_root_still_gets_simple():
    model, (x, _), _ = classifier()
    batch, loss = (x, problems.normal(40, 3)), lambda output, y: (output - y).cos().sum(1)
    sizes = curv.critical_batch(model, batch, loss, dataset_size=40)
    a, b = ratio_terms(oracle.gradient_matrix(model, batch, loss), 40)
    assert sizes.simple.value == pytest.approx(float(a / b))
    assert math.isnan(sizes.noise.value) and "convex" in sizes.noise.reason and "Going by `simple`" in str(sizes)
    assert "is 0" in curv.critical_batch(model, batch, nn.MSELoss(), curvature_examples=0).noise.reason


def test_the_model_is_left_as_found_and_an_unused_parameter_is_undefined():
    model, batch, loss = classifier()
    model.insert(1, nn.Dropout(0.5)).register_parameter("spare", nn.Parameter(problems.normal(2)))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch), 16, shuffle=True)
    state = torch.get_rng_state()
    first, second = (curv.critical_batch(model, loader, loss) for _ in range(2))
    assert torch.equal(state, torch.get_rng_state()) and all(p.grad is None for p in model.parameters())
    assert values(first) == values(second)
    assert "no gradient" in first.per_parameter["spare"].simple.reason


def test_a_loader_may_refill_its_tensors_and_a_model_may_squeeze():
    model, (x, y), _ = regression(42, 3, 1)
    expected = expected_values(model, (x, y), nn.MSELoss())
    model.register_forward_hook(lambda module, inputs, output: output.squeeze())
    slot = (torch.empty(2, 3).double(), torch.empty(2).double())
    loader = ((slot[0].copy_(a), slot[1].copy_(b)) for a, b in problems.cut((x, y[:, 0]), 2))
    assert values(curv.critical_batch(model, loader, nn.MSELoss())) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("curvature_examples", [256, 0])
def test_sorted_data_gets_a_warning(curvature_examples):
    model, (x, y), loss = classifier(600)
    sizes = partial(curv.critical_batch, model, loss=loss, curvature_examples=curvature_examples)
    assert not sizes((x, y)).notes
    with pytest.warns(UserWarning, match="Shuffle"):
        assert "sorted" in str(sizes((x[y.argsort()], y.sort().values)))


def test_the_print_gives_the_estimate_and_points_to_tune():
    model, batch, truth = regression(20000, 10, 2)
    model = nn.Sequential(OrderedDict({"<b>": model}))
    sizes = curv.critical_batch(model, batch, nn.MSELoss())
    assert 23 < truth[1] < 45
    for text in (" ".join(str(sizes).split()), sizes._repr_html_()):
        assert f"is about {sizes.noise.value:.2g}." in text and "curv.tune" in text
        assert (
            text.removeprefix("<p>").startswith("The critical batch size for one step")
            and "Use a" not in text
            and "curv.tune" in text
        )
    assert "<td>&lt;b&gt;.weight</td>" in sizes._repr_html_()


def test_the_print_gives_no_size_below_what_noise_is_known_to_exceed():
    sizes = curv.critical_batch(*classifier())
    simple = curv.Estimate(300, 250, 400, True)
    for low, start in ((1000, "Batches of up to 1,000"), (100, "The critical batch size for one step is about 300")):
        assert str(replace(sizes, simple=simple, noise=curv.Estimate(2000, low, math.inf, False))).startswith(start)


def test_refusals():
    model, batch, loss = classifier()
    for subject, data, options, message in [
        (model, [], {}, "at least two"),
        (model, problems.cut(batch, 1)[0], {}, "at least two"),
        (model, batch, {"dataset_size": 39}, "more than dataset_size"),
        (model, batch, {"dataset_size": 1e3}, "integer"),
        (model, batch, {"curvature_examples": -1}, "integer"),
        (model, batch, {"optimizer": torch.optim.Adam(model.parameters())}, "no step yet"),
        (model, (batch[0], torch.full((40,), -100)), {}, "ignored"),
        (model, (batch[0] * math.nan, batch[1]), {}, "NaN"),
        (model, batch, {"seconds": -1}, "seconds"),
    ]:
        with pytest.raises(curv.CurvError, match=message):
            curv.critical_batch(subject, data, loss, **options)


def sharded_cases():
    torch.manual_seed(1)
    model, batch, loss = images(50)
    adam = {"optimizer": trained(model, batch, loss)}
    return {
        "root on rank 0": (classifier(900), [531, 300, 69], {"dataset_size": 1000}),
        "root on all ranks, sampled": (sequences(90, 50), [11, 20, 59], {}),
        "an empty rank, adam": ((model, batch, loss), [0, 43, 7], adam),
        "sketched": (wide(200), [37, 100, 63], {"memory_limit": 16e6}),
    }


def on_each_rank(rank, world_size):
    found = {}
    for name, ((model, batch, loss), shards, options) in sharded_cases().items():
        shard = problems.cut(problems.cut(batch, shards)[rank], 25) if shards[rank] else []
        found[name] = curv.critical_batch(nn.parallel.DistributedDataParallel(model), shard, loss, **options)
    model, batch, loss = classifier(600)
    found["alone"] = curv.critical_batch(model, batch, loss, distributed=False).examples
    late_fault = [batch, (batch[0] * (math.nan if rank == 1 else 1), batch[1])]
    found["error"] = ranks.caught(lambda: curv.critical_batch(model, late_fault, loss))
    return found


def test_every_rank_gets_the_single_process_result_and_every_error():
    results = ranks.run(on_each_rank, world_size=3)
    for name, (problem, _, options) in sharded_cases().items():
        expected = curv.critical_batch(*problem, **options)
        for found in results:
            assert numbers(found[name]) == pytest.approx(numbers(expected), rel=1e-7), name
            assert found[name].notes == expected.notes
    for found in results:
        assert found["alone"] == 600
        assert isinstance(found["error"], curv.CurvError) and "NaN" in str(found["error"])
