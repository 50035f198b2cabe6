import oracle
import pytest
from problems import (
    GOLDEN_CASES,
    PUBLISHED_RTOL,
    assert_report,
    frozen_problem,
    golden,
    half_squared_error,
    published,
)

import curv


@pytest.mark.parametrize("loss", [half_squared_error, curv.least_squares])
@pytest.mark.parametrize("method", ["exact", "kron", "ekfac"])
def test_published_values(method, loss):
    model, batch, values = published()
    block = curv.analyze(model, batch, loss, method=method)["0.weight"]
    assert block.method == method
    assert len(values) == 26
    assert {name: block[name] for name in values} == pytest.approx(values, rel=PUBLISHED_RTOL)


@pytest.mark.parametrize("method", ["exact", "kron", "ekfac"])
def test_oracle_gives_the_published_values(method):
    model, batch, values = published()
    block = oracle.analyze(model, batch, half_squared_error, method)["0.weight"]
    block |= oracle.layer_statistics(model, batch, half_squared_error, "0.weight")
    assert {name: block[name] for name in values} == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize("method", ["exact", "kron"])
@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_frozen_cases(name, method):
    frozen = golden(name)
    report = curv.analyze(*frozen_problem(frozen["case"]), method=method)
    assert_report(report, frozen[method], block_diagonal=method == "kron")


@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_frozen_cases_in_float32(name):
    frozen = golden(name)
    model, (inputs, targets), loss = frozen_problem(frozen["case"])
    batch = inputs.float(), targets.float() if targets.is_floating_point() else targets
    report = curv.analyze(model.float(), batch, loss)
    for key, block in report.items():  # in a softmax head this is a sum that cancels to zero
        assert block["mean_backprop"] == pytest.approx(frozen["exact"][key].pop("mean_backprop"), abs=1e-6)
    assert_report(report, frozen["exact"], rtol=1e-3)


def test_frozen_cases_cover_rank_deficient_hessians():
    def rank(name, block):
        return golden(name)["exact"][block]["H_rank"]

    assert rank("deep_relu_few_rows", "total") == 4 * 2  # limited by the rows
    assert 0 < rank("deep_relu_many_rows", "4.weight") <= 8  # by softmax's null space
    assert rank("rank_deficient_repeated_inputs", "total") == 3 * 2  # by the distinct inputs
    assert rank("rank_deficient_bottleneck", "total") < 12 * 4
