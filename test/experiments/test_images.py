import argparse
import collections
import datetime
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from curv import CurvError
from curv_experiments import images, policies
from curv_experiments.resnet import ResNet50


def gray_levels(batch):
    return ((batch[0][:, 0, 0, 0] * 0.229 + 0.485) * 255).round().long()


def write_folder(folder, names):
    for position, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        Image.new("L", (40, 30), position).save(folder / name / "a.PNG")
        Image.new("RGBA", (30, 40), (position,) * 4).save(folder / name / "b.png")
        (folder / name / "._a.PNG").write_bytes(b"resource fork")
        (folder / name / "Thumbs.db").write_bytes(b"thumbnails")
        (folder / name / ".ipynb_checkpoints").mkdir()
        Image.new("L", (40, 30), position).save(folder / name / ".ipynb_checkpoints" / "a-checkpoint.png")
    return folder


@pytest.mark.parametrize("shape", [(300, 400, 3), (517, 260, 3), (64, 64, 3)])
def test_preprocessing_equals_a_resize_and_crop_in_torch(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    size = [int(256 * side / min(shape[:2])) for side in shape[:2]]
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    resized = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)[0]
    top, left = (round((side - 224) / 2) for side in size)
    crop = resized[:, top : top + 224, left : left + 224].permute(1, 2, 0)
    expected = (crop - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    found = images.preprocess(Image.fromarray(pixels)).permute(1, 2, 0)
    torch.testing.assert_close(found, expected, rtol=0, atol=1.01 / 255 / 0.224)  # one level of rounding


@pytest.mark.parametrize(("names", "labels"), [(["cat", "dog"], [0, 1]), (["9", "10"], [9, 10])])
def test_a_folder_is_labelled_and_cached_until_it_changes(tmp_path, names, labels, capsys):
    folder = write_folder(tmp_path / "val", names)
    for _ in range(2):
        batch = images.folder_batch(folder, 10, seed=0, classes=20, cache=tmp_path)
        assert batch[0].shape == (4, 3, 224, 224)
        assert batch[1].tolist() == [labels[level] for level in gray_levels(batch)]
        assert len(list(tmp_path.glob("*.pt"))) == 1
    assert ("2 classes and the model 20" in capsys.readouterr().err) == (names[0] == "cat")
    (folder / names[0] / "b.png").write_bytes(b"damaged")
    with pytest.raises(CurvError, match=r"cannot read the image .*b\.png"):
        images.folder_batch(folder, 10, seed=0, classes=20, cache=tmp_path)


@pytest.mark.parametrize("form", ["parquet", "saved", "streamed"])
def test_a_local_data_set(tmp_path, form, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = datasets.Dataset.from_dict({"img": [Image.new("L", (9, 9), i) for i in range(6)], "label": range(6)})
    if form == "saved":
        datasets.DatasetDict(validation=rows).save_to_disk(tmp_path / "set")
    else:
        rows.to_parquet(tmp_path / "set" / "validation.parquet")
    name, load = str(tmp_path / "set"), datasets.load_dataset
    if form == "streamed":  # as a name on the hub is
        monkeypatch.setattr(datasets, "load_dataset", lambda _, **options: load(str(tmp_path / "set"), **options))
        name = "owner/set"
    batch = images.dataset_batch(name, 4, split=None, seed=0, cache=tmp_path)
    assert len(set(batch[1].tolist())) == 4
    assert torch.equal(gray_levels(batch), batch[1])
    with pytest.raises(CurvError, match="--split one of validation"):
        images.dataset_batch(name, 4, split="train", seed=0, cache=tmp_path)


RAMP = np.linspace(0, 1, 256)[None].repeat(256, 0)


def first_image(folder):
    return images.folder_batch(folder, 1, seed=0, classes=1, cache=folder)[0][0]


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("a.png", "<u2", 65535),
        ("a.tif", "<u2", 65535),
        ("a.tiff", ">u2", 65535),
        ("a.pgm", "i4", 65535),
        ("a.tif", "i4", 255),
        ("a.tif", "f4", 1),
        ("a.tif", "f4", 255),
        ("a.gif", "u1", 255),
        ("a.jfif", "u1", 255),
        ("a.avif", "u1", 255),
    ],
)
def test_every_depth_and_format_gives_the_same_picture(tmp_path, name, dtype, white):
    (tmp_path / "0").mkdir()
    Image.fromarray((RAMP * white + (white > 1) * 1e-6).astype(dtype)).save(tmp_path / "0" / name)
    levels = first_image(tmp_path)[0] * 0.229 + 0.485
    tolerance = 3 / 255 if name in ("a.jfif", "a.avif") else 1e-6  # these two are lossy
    np.testing.assert_allclose(levels, RAMP[16:240, 16:240], rtol=0, atol=tolerance)


def test_a_photograph_is_turned_upright_once(tmp_path):
    (tmp_path / "0").mkdir()
    upright, exif = Image.fromarray((RAMP * 255).astype("u1")), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.rotate(90).save(tmp_path / "0" / "a.png", exif=exif)
    assert torch.equal(first_image(tmp_path), images.preprocess(upright))


def test_files_that_are_not_used_are_named(tmp_path, capsys):
    (tmp_path / "0").mkdir()
    for name in ("a.heic", "b.heic"):
        (tmp_path / "0" / name).write_bytes(b"a photograph")
    Image.fromarray((RAMP - 0.5).astype("f4")).save(tmp_path / "0" / "signed.tif")
    with pytest.raises(CurvError, match=r"signed\.tif.*from -0\.5 to 0\.5"):
        first_image(tmp_path)
    assert "not read as images: 2 .heic" in capsys.readouterr().err


def test_the_stored_cache_opens():
    inputs, targets = images.cached_batch(Path(__file__).parents[1] / "fixtures" / "snr_batch_v1.pt", 1)
    assert inputs.flatten().tolist() == list(range(12))
    assert targets.tolist() == [3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((np.ones((2, 3)), np.ones(2)), "must hold tensors"),
        ({"x": torch.ones(2, 3)}, "must hold tensors"),
        ((torch.ones(2, 3), torch.ones(3)), "2 inputs and 3 targets"),
        ((torch.ones(2, 3).byte(), torch.ones(2)), "normalised floats"),
        ((torch.ones(2, 3), torch.ones(2)), "as integers"),
        ({"version": 2}, "version 2"),
    ],
)
def test_a_bad_cache_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "batch.pt")
    with pytest.raises(CurvError, match=message):
        images.cached_batch(tmp_path / "batch.pt", 8)


class WritesWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Config(dict):
    pass


def test_objects_beside_the_tensors_are_neither_refused_nor_run(tmp_path):
    beside = {
        "args": argparse.Namespace(lr=0.1, data=Path("data")),
        "accuracy": np.float64(0.76),
        "history": np.arange(3),
        "counts": collections.defaultdict(list, a=[1]),
        "config": Config(lr=0.1, depth=50),
        "recent": collections.deque([0.5, 0.4]),
        "on": datetime.date(2020, 1, 1),
        "other": WritesWhenLoaded(tmp_path / "written"),
    }
    torch.save({"inputs": torch.ones(2, 3), "targets": torch.arange(2), **beside}, tmp_path / "batch.pt")
    allowed = set(torch.serialization.get_safe_globals())
    assert images.cached_batch(tmp_path / "batch.pt", 8)[1].tolist() == [0, 1]
    assert not (tmp_path / "written").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_tensors_inside_a_subclass_of_dict_are_read(tmp_path):
    saved = Config(inputs=torch.ones(2, 3), targets=torch.arange(2), config=Config(lr=0.1))
    torch.save(saved, tmp_path / "batch.pt")
    assert images.cached_batch(tmp_path / "batch.pt", 8)[1].tolist() == [0, 1]


def test_checkpoints_load_in_every_wrapping(tmp_path, capsys):
    state, path = ResNet50(classes=7).state_dict(), tmp_path / "model.pt"

    def under(prefix):
        return {prefix + key: value for key, value in state.items()}

    def assert_loads(path):
        model, classes = policies.checkpoint_policy(path)
        assert classes == 7
        assert not model.training
        assert all(torch.equal(state[key], loaded) for key, loaded in model.state_dict().items())

    beside = {"args": argparse.Namespace(lr=0.1), "best": np.float32(0.7)}
    lightning = under("model._orig_mod.") | under("teacher.") | {"loss.weight": torch.ones(7)}
    for saved in (
        state,
        {"model_state": under("module."), "epoch": 3},
        {"model": "resnet50", "model_state_dict": state},
        {"state_dict": lightning, "hyper_parameters": beside},
    ):
        torch.save(saved, path)
        assert_loads(path)
    assert "using model.*, not teacher.*" in capsys.readouterr().err
    torch.save({"model": state, **beside}, path, _use_new_zipfile_serialization=False)
    try:
        assert_loads(path)
    except CurvError as error:  # newer versions of torch have no safe reader for this format
        assert torch.__version__ >= "2.14" and "save it anew" in str(error)
        torch.save(torch.load(path, weights_only=False), path)
        assert_loads(path)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert_loads(tmp_path / "model.safetensors")

    for saved, message in (
        ({"fc.weight": state["fc.weight"]}, "Missing key"),
        ({"weights": {}}, "keys are weights"),
        ({"model": torch.nn.Linear(2, 2)}, "pickled object, which is not loaded"),
    ):
        torch.save(saved, path)
        with pytest.raises(CurvError, match=message):
            policies.checkpoint_policy(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(CurvError, match="cannot read"):
        policies.checkpoint_policy(path)
