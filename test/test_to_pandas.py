"""Results become data frames with a column for each statistic."""

import pandas as pd
import pytest
from operator_cases import classifier

import curv


def test_a_report():
    report = curv.analyze(*classifier())
    frame = report.to_pandas()
    assert list(frame.index) == [*report, "total"] and set(frame.columns) == {"method", "size", *report["0.bias"]}
    assert frame.loc["2.weight", "H_l2"] == report["2.weight"]["H_l2"] and frame.loc["total", "size"] == 39
    with pytest.raises(TypeError, match="to_pandas"):
        pd.DataFrame(report)


def test_critical_batch_sizes_and_snr_curves():
    model, (x, y), loss = classifier(64)
    sizes = curv.critical_batch(model, (x, y.clamp_max(1)), loss)
    assert sizes.to_pandas().loc["2.bias", "simple_high"] == sizes.per_parameter["2.bias"].simple.high
    assert sizes.to_pandas().loc["total", "noise"] == sizes.noise.value
    curves = curv.rollout_snr(model, (x, y), ["grpo", "rloo"], [2, 4])
    assert curves.to_pandas().loc[("rloo", 4), "snr"] == curves["rloo"][4]["snr"]


def test_an_operators_results():
    op = curv.curvature(*classifier())
    pairs, trace, diagonal, density = op.eigenpairs(2), op.trace(), op.diagonal(), op.density(probes=2, steps=3)
    assert pairs.to_pandas()["value"].tolist() == pairs.values.tolist()
    assert trace.to_pandas()["high"].tolist() == [trace.high]
    assert diagonal.to_pandas()["value"].tolist() == diagonal.value.tolist()
    assert density.to_pandas().query("probe == 1")["node"].tolist() == density.nodes[1].tolist()
