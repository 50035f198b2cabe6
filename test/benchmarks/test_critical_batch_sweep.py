import copy
import math
import shutil
from pathlib import Path

import batch_measurements as measurements
import pytest
import torch.nn.functional as F
from critical_batch import main

from curv_experiments.digits import load_digits

SMALL = "--workers 1 --seeds 1 --models mlp --optimizers sgd --batch_sizes 16 64 256 --targets 1.5 1 "
SMALL += "--dataset_size 300 --checkpoints 1 --draws 4"


def test_fit_recovers_the_critical_size_and_gives_nan_without_a_bend():
    sizes = [4, 16, 64, 256]
    costs = [7 * (1 + 50 / size) for size in sizes]
    assert measurements.fit(sizes, costs) == pytest.approx((7, 50), rel=0.01)
    assert measurements.fit(sizes, costs, floor=7) == pytest.approx((7, 50), rel=0.01)
    assert math.isnan(measurements.fit(sizes, [1 / size for size in sizes])[1])


@pytest.mark.parametrize(("model_name", "name"), [("mlp", "sgd"), ("cnn", "adam")])
def test_training_all_rates_at_once_matches_plain_training_loops(model_name, name):
    data, start = load_digits(train_size=200)[0], measurements.MODELS[model_name]()
    (arrival,) = measurements.race(start, name, data, batch_size=32, targets=[1.2], seed=0, max_steps=30)

    def steps_to_target(rate):
        model = copy.deepcopy(start)
        optimizer = measurements.OPTIMIZERS[name](model.parameters(), lr=rate)
        for step, batch in zip(range(1, arrival.steps + 1), measurements.batches(data, 32, 0), strict=False):
            optimizer.zero_grad()
            F.cross_entropy(model(batch.images), batch.labels).backward()
            optimizer.step()
            if F.cross_entropy(model(data.images), data.labels) <= 1.2:
                return step
        return math.inf

    assert min(map(steps_to_target, measurements.RATES[name])) == steps_to_target(arrival.rate) == arrival.steps


def test_a_run_resumes_from_a_stored_sweep_and_keeps_other_runs(tmp_path, monkeypatch, capsys):
    stored = Path(__file__).parents[1] / "fixtures" / "critical-batch-sweep-v1.json"
    shutil.copy(stored, tmp_path / "mlp-sgd-0-sweep.json")
    flags = [*SMALL.split(), "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.delattr("critical_batch.race")
        main(flags)
    assert (tmp_path / "table.md").read_text().count("| mlp, sgd |") == 5
    assert (tmp_path / "critical-batch.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        main([*flags, "--targets", "1.4"])
    assert "another --targets" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*flags, "--seeds", "2", "--max_steps", "1", "--out", str(tmp_path / "new")])
    assert "did not reach" in capsys.readouterr().err
