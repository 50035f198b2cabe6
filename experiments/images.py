"""One batch of ImageNet-style images: from a cache file, a folder of classes or a Hugging Face data set."""

import hashlib
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm.auto import tqdm

from curv import CurvError
from curv._files import check_version, replacing
from curv_experiments.saved_tensors import load_tensors

ImageBatch = tuple[Tensor, Tensor]
Examples = Iterable[tuple[Image.Image, int]]

CACHE_VERSION = 1
PREPROCESSING = 2  # part of a cache's name: increase it whenever `preprocess` changes
RESIZE, CROP = 256, 224
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP"}  # as Pillow names them
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}


def preprocess(image: Image.Image) -> Tensor:
    """Resize the shorter side to 256, crop the central 224 × 224, and normalise as for ImageNet."""
    image = _in_eight_bits(ImageOps.exif_transpose(image)).convert("RGB")
    width, height = (RESIZE * side // min(image.size) for side in image.size)
    left, top = round((width - CROP) / 2), round((height - CROP) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + CROP, top + CROP))
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - MEAN) / DEVIATION


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or 32-bit grayscale image to 0..255. Pillow's own conversion would clip it."""
    if image.mode[0] not in "IF":
        return image
    levels = np.asarray(image, dtype=np.float64)
    # 32-bit pixels have no fixed white: take the first of the usual ones that holds them.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    low, high = levels.min(), levels.max()
    if not 0 <= low <= high <= whites[-1]:
        raise CurvError(f"an image's pixels run from {low:g} to {high:g}; save them in 8 or 16 unsigned bits")
    white = next(white for white in whites if high <= white)
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))


def cached_batch(path: Path, size: int) -> ImageBatch:
    """The first `size` examples of a saved pair, or of a dict with "inputs" and "targets"."""
    saved = load_tensors(path)
    if isinstance(saved, Mapping):
        check_version(saved.get("version", 1), CACHE_VERSION, path)  # a batch that the user saved has none
        saved = saved.get("inputs", saved.get("images")), saved.get("targets", saved.get("labels"))
    match saved:
        case [Tensor() as inputs, Tensor() as targets] if targets.ndim == 1 and inputs.ndim > 1:
            if not 0 < len(inputs) == len(targets):
                raise CurvError(f"{path} holds {len(inputs)} inputs and {len(targets)} targets")
            if not inputs.is_floating_point():
                raise CurvError(f"the inputs in {path} are {inputs.dtype}; save them as normalised floats")
            if targets.is_floating_point():
                raise CurvError(f"the targets in {path} are {targets.dtype}; save them as integers")
            return inputs[:size].float(), targets[:size].long()
    raise CurvError(f"{path} must hold tensors (inputs, targets), as a pair or a dict with those two keys")


def folder_batch(folder: Path, size: int, *, seed: int, classes: int, cache: Path) -> ImageBatch:
    """A random batch from folder/class/image. Class names that are all numbers are the labels themselves."""
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name[0] not in "._")
    numbered = all(name.isdecimal() for name in names)
    everything = [
        (path, int(name) if numbered else position)
        for position, name in enumerate(names)
        for path in _visible_files(folder / name)
    ]
    files = [(path, label) for path, label in everything if path.suffix.lower() in SUFFIXES]
    if skipped := Counter(path.suffix or path.name for path, _ in everything if path.suffix.lower() not in SUFFIXES):
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
        print(f"warning: {folder} has files that are not read as images: {kinds}", file=sys.stderr)
    if not files:
        raise CurvError(f"{folder} has no images in class folders, such as {folder / 'n01440764' / 'a.jpg'}")
    if not numbered and len(names) != classes:
        print(
            f"warning: {folder} has {len(names)} classes and the model {classes}. Their labels are 0, 1, … "
            "in alphabetical order; to choose the labels, name the folders by number.",
            file=sys.stderr,
        )
    chosen = random.Random(seed).sample(files, min(size, len(files)))
    key = [(_stamp(path), label) for path, label in chosen]
    return _cached(cache, key, len(chosen), lambda: ((_read_image(path), label) for path, label in chosen))


def dataset_batch(name: str, size: int, *, split: str | None, seed: int, cache: Path) -> ImageBatch:
    """A random batch from a data set on the Hugging Face hub, which is streamed, or in a local folder."""
    key = (name, split, size, seed, [_stamp(path) for path in _visible_files(Path(name))])
    return _cached(cache, key, size, lambda: _dataset_examples(name, split, seed))


def _dataset_examples(name: str, split: str | None, seed: int) -> Iterator[tuple[Image.Image, int]]:
    try:
        import datasets

        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            splits = datasets.load_from_disk(name)
        else:
            splits = datasets.load_dataset(name, streaming=not Path(name).exists())
    except Exception as error:
        raise CurvError(f"cannot load the data set {name}: {error}") from error
    if not isinstance(splits, Mapping):
        splits = {split or "validation": splits}
    split = split or ("validation" if "validation" in splits else next(iter(splits)))
    if split not in splits:
        raise CurvError(f"{name} has no split {split!r}; give --split one of {', '.join(splits)}")
    print(f"reading the split {split!r} of {name}")
    for row in splits[split].shuffle(seed=seed):
        image = next((value for value in row.values() if isinstance(value, Image.Image)), None)
        label = next((row[key] for key in ("label", "labels", "fine_label", "cls") if key in row), None)
        if image is None or not isinstance(label, int):
            raise CurvError(f'{name} needs an image and an integer "label"; its columns are {", ".join(row)}')
        yield image, label


def _read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return _in_eight_bits(ImageOps.exif_transpose(image))
    except (OSError, CurvError, Image.DecompressionBombError) as error:
        raise CurvError(f"cannot read the image {path}: {error}") from error


def _visible_files(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts))


def _stamp(path: Path) -> tuple[str, int, int]:
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def _cached(folder: Path, key: object, size: int, examples: Callable[[], Examples]) -> ImageBatch:
    """Preprocess the examples, or load them from the cache. The file is named after `key`, so it cannot be stale."""
    path = folder / f"batch-{hashlib.sha256(repr((key, PREPROCESSING)).encode()).hexdigest()[:12]}.pt"
    if not path.exists():
        progress = tqdm(islice(examples(), size), "images", size, leave=False, disable=None)
        pairs = [(preprocess(image), label) for image, label in progress]
        if not pairs:
            raise CurvError("the data set is empty")
        inputs, targets = zip(*pairs, strict=True)
        with replacing(path) as file:
            torch.save(
                {"version": CACHE_VERSION, "inputs": torch.stack(inputs), "targets": torch.tensor(targets)}, file
            )
    print(f"the batch is cached in {path}")
    return cached_batch(path, size)


def renormalised(batch: ImageBatch, mean: Tensor, deviation: Tensor) -> ImageBatch:
    """Normalise with this mean and standard deviation instead of ImageNet's. Equal ones leave it bit-identical."""
    return batch[0] * (DEVIATION / deviation) + (MEAN - mean) / deviation, batch[1]
