"""MNIST digits for the experiments: the 5,000 that ship in data/, or the full set from its IDX files."""

import gzip
import hashlib
import http.client
import math
import os
import struct
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curv import CurvError
from curv._files import replacing

SHIPPED = Path(__file__).with_name("data")
MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}


class Split(NamedTuple):
    """Images of shape (n, 1, width, width) in float32, and labels of shape (n,) in int64."""

    images: Tensor
    labels: Tensor


def load_digits(
    *, width: int = 8, train_size: int = 4000, folder: str | Path | None = None, seed: int = 0
) -> tuple[Split, Split]:
    """Return `train_size` shuffled training digits and the held-out ones, shrunk to `width` pixels a side.

    Pixels are standardised by one mean and one standard deviation, those of the training digits. `folder` holds
    MNIST's four IDX files, whose test set is then held out. Without it, there are 4,000 and 1,000 digits.
    """
    source = SHIPPED if folder is None else Path(os.path.expanduser(folder))
    images, labels = _read_split(source, "train")
    held_images, held_labels = _read_split(source, "heldout" if folder is None else "t10k")
    if not 1 <= train_size <= len(labels):
        hint = " (--data or --download gives all 60,000)" if folder is None else ""
        raise CurvError(f"asked for {train_size} training digits, but there are {len(labels)}{hint}")
    if not 1 <= width <= images.shape[-1]:
        raise CurvError(f"the width must be between 1 and {images.shape[-1]} pixels, not {width}")
    chosen = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))[:train_size]
    images, held_images = (F.adaptive_avg_pool2d(x[:, None].float(), width) for x in (images[chosen], held_images))
    deviation, mean = torch.std_mean(images, correction=0)
    if deviation == 0:
        raise CurvError(f"every pixel of the training images from {source} has the same value")
    return Split((images - mean) / deviation, labels[chosen]), Split((held_images - mean) / deviation, held_labels)


def download_digits(folder: str | Path) -> None:
    """Fetch those of MNIST's four files that `folder` lacks, and check every one against its MD5 sum."""
    folder = Path(os.path.expanduser(folder))
    folder.mkdir(parents=True, exist_ok=True)
    for name, md5 in MD5.items():
        path = folder / name
        if path.exists():
            if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != md5:
                raise CurvError(f"{path} has the wrong checksum for MNIST; remove it, or choose another folder")
            continue
        try:
            with urllib.request.urlopen(MIRROR + name, timeout=30) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise CurvError(f"could not download {MIRROR}{name}: {error}") from error
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
            raise CurvError(f"{MIRROR}{name} arrived with the wrong checksum and was not saved; try again")
        with replacing(path) as file:
            file.write(content)


def _read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    image_path, label_path = _find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1)
    images, labels = _read_idx(image_path, 3), _read_idx(label_path, 1)
    if len(images) != len(labels):
        raise CurvError(f"{image_path} holds {len(images)} images, but {label_path} holds {len(labels)} labels")
    if labels.max() > 9:
        raise CurvError(f"{label_path} holds the label {int(labels.max())}; digits go from 0 to 9")
    return images, labels.long()


def _find(folder: Path, stem: str, axes: int) -> Path:
    # Some archivers unpack "x-idx3-ubyte.gz" as "x.idx3-ubyte", and torchvision keeps its files in MNIST/raw.
    for parent in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for name in (f"{stem}{dash}idx{axes}-ubyte{suffix}" for suffix in ("", ".gz") for dash in "-."):
            if (parent / name).is_file():
                return parent / name
    raise CurvError(f"{folder} has no {stem}-idx{axes}-ubyte, gzipped or not; --download fetches MNIST")


def _read_idx(path: Path, axes: int) -> Tensor:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # not by suffix: browsers unpack a download and keep its name
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise CurvError(f"{path} is truncated or damaged: {error}") from error
    start = 4 + 4 * axes
    if len(content) <= start or content[:4] != bytes([0, 0, 8, axes]):
        raise CurvError(f"{path} is not an IDX file of {'images' if axes == 3 else 'labels'}")
    shape = struct.unpack(f">{axes}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise CurvError(
            f"{path} is truncated or damaged: its header promises {math.prod(shape)} bytes, "
            f"and {len(content) - start} follow"
        )
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=start).reshape(shape).copy())
