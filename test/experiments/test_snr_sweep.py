import functools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import curv
from curv_experiments import policies, snr_sweep
from curv_experiments.snr_sweep import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = ["--batch_size", "32", "--rollouts", "4", "16", "64"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


_trained_once = functools.cache(policies.digits_policy)


@pytest.fixture
def quick(monkeypatch):
    """For the tests of resuming, which need neither a fresh training nor a picture."""
    monkeypatch.setattr(policies, "digits_policy", _trained_once)
    monkeypatch.setattr(snr_sweep, "plot", lambda points, path: None)


def read(name="snr.json"):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)


def fail_at(monkeypatch, count, error):
    """Make each call that asks for `count` rollouts raise; return the list of what was asked for."""
    real, asked = curv.rollout_snr, []

    def rollout_snr(model, batch, estimators, rollouts, **options):
        asked.append(rollouts)
        if count in np.atleast_1d(rollouts):
            raise error
        return real(model, batch, estimators, rollouts, **options)

    monkeypatch.setattr(curv, "rollout_snr", rollout_snr)
    return asked


def test_the_default_sweep():
    main([])
    points = read()
    assert list(points) == ["grpo", "reinforce_with_baseline", "reinforce_with_p_normalization"]
    for curve in points.values():
        assert list(curve) == [str(2**power) for power in range(2, 21, 2)]
        for point in curve.values():
            assert list(point) == ["snr", "mean", "var"]
            assert point["snr"] == pytest.approx(point["mean"] / point["var"])
        assert curve["1048576"]["snr"] > 100 * curve["4"]["snr"]
    assert read("snr.settings.json")["settings"]["batch_size"] == 1024
    assert Image.open("snr.png").size == (780, 520)


def test_a_failed_point_is_null_and_is_retried(monkeypatch, capsys, quick):
    with monkeypatch.context() as patch:
        fail_at(patch, 16, RuntimeError("out of memory"))
        with pytest.raises(SystemExit, match="1"):
            main(SMALL)
    assert "GRPO at N = 16 failed: RuntimeError: out of memory" in capsys.readouterr().err
    assert [point is None for point in read()["grpo"].values()] == [False, True, False]
    asked = fail_at(monkeypatch, None, None)
    main(SMALL)
    assert asked == [[16]]
    assert read()["grpo"]["16"]["snr"] > 0


def test_an_interrupted_sweep_resumes_to_the_same_result(monkeypatch, quick):
    flags = [*SMALL, "--method", "sample", "--samples", "4", "--estimators", "MaxRL"]
    main([*flags, "--output", "whole/points.json"])
    with monkeypatch.context() as patch:
        fail_at(patch, 64, KeyboardInterrupt())
        with pytest.raises(SystemExit, match="130"):
            main(flags)
    assert list(read()["reinforce_with_p_normalization"]) == ["4", "16"]
    asked = fail_at(monkeypatch, None, None)
    main(flags)
    assert asked == [64]
    assert read() == read("whole/points.json")
    assert list(read()["reinforce_with_p_normalization"]["4"]) == ["snr", "mean", "var"]
    assert list(read("snr.settings.json")["intervals"]["reinforce_with_p_normalization"]) == ["4", "16", "64"]


def test_a_second_sweep_on_one_output_is_refused_and_the_first_completes(monkeypatch, capsys, quick):
    real = curv.rollout_snr

    def start_another(*args, **options):
        with pytest.raises(SystemExit, match="1"):
            main([*SMALL, "--seed", "1"])
        return real(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(curv, "rollout_snr", start_another)
        main([*SMALL, "--estimators", "grpo"])
    assert "another run is writing snr.json" in capsys.readouterr().err
    main([*SMALL, "--estimators", "rloo"])
    assert [list(curve) for curve in read().values()] == [["4", "16", "64"]] * 2


def test_the_stored_sweep_resumes_and_other_settings_keep_it(quick):
    for suffix in (".json", ".settings.json"):
        shutil.copy(FIXTURES / f"snr_v1{suffix}", f"snr{suffix}")
    main(SMALL)
    resumed = read()
    assert resumed["grpo"]["4"] == {"snr": 2.0, "mean": 0.5, "var": 0.25}
    assert resumed["grpo"]["16"]["snr"] > 0
    with pytest.warns(RuntimeWarning, match="always zero"):
        main([*SMALL, "1", "--seed", "1"])
    assert read("snr.1.json") == resumed
    assert read()["grpo"]["4"]["snr"] != 2.0
    assert read()["grpo"]["1"] == {"snr": None, "mean": 0, "var": 0}
    main([*SMALL, "--output", "snr.1.json"])
    assert read("snr.1.json") == resumed


def test_a_sweep_from_a_newer_curv_is_refused_and_left_alone(quick, capsys):
    shutil.copy(FIXTURES / "snr_v1.json", "snr.json")
    Path("snr.settings.json").write_text('{"version": 2}')
    with pytest.raises(SystemExit):
        main(SMALL)
    assert "upgrade curv" in capsys.readouterr().err
    assert Path("snr.json").read_bytes() == (FIXTURES / "snr_v1.json").read_bytes()
    assert read("snr.settings.json") == {"version": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plotting_a_file_with_nulls(monkeypatch, encoding):
    points, figures, save = read(FIXTURES / "snr_v1.json"), [], Figure.savefig
    points["_mine $\\x$"] = {"16": {"snr": 3}, "4": {"snr": math.nan}}
    Path("old.json").write_text(json.dumps(points), encoding=encoding)
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    main(["--plot", "old.json"])
    (axes,) = figures[0].axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["GRPO", "RLOO", "MaxRL", "_mine $\\x$"]
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), [[4, 2], [16, math.nan], [64, 40]])
    np.testing.assert_array_equal(axes.lines[3].get_xydata(), [[4, math.nan], [16, 3]])
    assert axes.xaxis.get_transform().base == 2
    assert Path("old.png").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"grpo": ', "not valid JSON"),
        ("[]", "JSON object"),
        ('{"version": 1}', "must map numbers of rollouts"),
        ('{"grpo": {"four": null}}', "'four'"),
        ('{"grpo": {"4": {"snr": "1,5"}}}', "a number as"),
        ('{"grpo": {"4": null}}', "nothing to plot"),
    ],
)
def test_a_file_that_cannot_be_plotted(text, message, capsys):
    Path("bad.json").write_text(text)
    with pytest.raises(SystemExit, match="1"):
        main(["--plot", "bad.json"])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [["--images", "."], ["--rollouts", "0"], ["--figure", "a.doc"], ["--output", "lr0.1"], ["--output", "a.png"]],
)
def test_bad_flags_write_nothing(flags):
    with pytest.raises(SystemExit, match="2"):
        main(flags)
    assert not list(Path().iterdir())


def test_a_hugging_face_model_on_a_cached_batch(capsys):
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3))
    model.save_pretrained("model")
    flags = ["--model", "model", "--cached_batch", "batch.pt", "--rollouts", "8"]
    for _ in range(2):  # another batch under the same name must not resume
        batch = torch.randn(5, 3, 16, 16), torch.randint(3, (5, 2))[:, 0]
        torch.save(batch, "batch.pt")
        main(flags)
        assert read()["grpo"]["8"] == pytest.approx(curv.rollout_snr(model.eval(), batch, "grpo", 8)["grpo"][8], 1e-4)
    torch.save((batch[0], batch[1] + 3), "batch.pt")
    with pytest.raises(SystemExit, match="1"):
        main(flags)
    assert "the model has 3 classes" in capsys.readouterr().err


def test_images_are_normalised_as_a_hugging_face_models_preprocessor_says():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3))
    model.save_pretrained("model")
    Path("model/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    Path("val/1").mkdir(parents=True)
    Image.new("RGB", (8, 8), "white").save("val/1/white.png")
    main(["--model", "model", "--images", "val", "--rollouts", "8"])
    expected = curv.rollout_snr(model.eval(), (torch.full((1, 3, 224, 224), 2.0), torch.tensor([1])), "grpo", 8)
    assert read()["grpo"]["8"] == pytest.approx(expected["grpo"][8], 1e-3)


def test_the_pretrained_resnet_on_a_folder():
    from huggingface_hub import hf_hub_download
    from matplotlib.cbook import get_sample_data

    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    uniform = 652  # ImageNet's "military uniform", which Grace Hopper wears in the picture
    Path(f"val/{uniform}").mkdir(parents=True)
    shutil.copy(get_sample_data("grace_hopper.jpg", asfileobj=False), f"val/{uniform}")
    main(["--checkpoint", weights, "--images", "val", "--rollouts", "4", "1024", "--estimators", "rloo"])
    inputs = torch.load(next(Path().glob("batch-*.pt")))["inputs"]
    model, _ = policies.checkpoint_policy(Path(weights))
    p = model(inputs).softmax(1)[0, uniform]
    assert p > 0.2
    signal = sum(float(g.square().sum()) for g in torch.autograd.grad(p, model.parameters()))
    assert read()["reinforce_with_baseline"]["4"]["mean"] == pytest.approx(signal * (3 / 4) ** 2, rel=1e-3)
