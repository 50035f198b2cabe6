"""The scripts' tiny data sets, each as a training part and a held-out part. Each set's folder links to this file."""

import re
import sys
from collections import Counter
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from curv_experiments.digits import load_digits

FIXED = "fixed" in sys.argv
VOCABULARY, PAD, MASK = 64, 0, 1


def digits(width=8):
    """Standardised MNIST images of shape (n, 1, width, width), and labels: 4,000 and 1,000."""
    return load_digits(width=width)


def pixels(width=8):
    """The same digits, with pixels from 0 to 1."""
    return [((x - x.min()) / (x.max() - x.min()), y) for x, y in digits(width)]


def table(rows=12_000, columns=12):
    """Standard normal features, and a smooth function of them with noise, of shape (n,) and variance 1."""
    x = _normal(rows + 1000, columns, seed=1)
    y = torch.tanh(x @ _normal(columns, 8, seed=2) / columns**0.5 * 1.5 + 0.5) @ _normal(8, seed=3)
    return _split(x, (y - y.mean()) / y.std() + 0.1 * _normal(len(y), seed=4))


def classes(rows=12_000, columns=20, count=6):
    """Standardised features from two overlapping Gaussian clusters a class, and labels."""
    cluster = torch.randint(2 * count, (rows + 1000,), generator=_generator(5))
    x = _normal(2 * count, columns, seed=6)[cluster] + 1.3 * _normal(len(cluster), columns, seed=7)
    return _split(x / x.std(), cluster % count)


def waves(length=12, rows=10_000):
    """Noisy sine waves of shape (n, length, 1), and the next value of each, of shape (n,)."""
    speed, phase = torch.rand(2, rows + 1000, 1, generator=_generator(8))
    series = 1.4 * torch.sin((0.3 + speed) * torch.arange(length + 1) + 6.3 * phase)
    series += 0.1 * _normal(*series.shape, seed=9)
    return _split(series[:, :-1, None], series[:, -1])


def ratings(rows=40_000, count=100):
    """(user, item) pairs, and ratings of rank 3 with noise, of variance near 1."""
    pairs = torch.randint(count, (rows + 1000, 2), generator=_generator(10))
    users, items = _normal(2, count, 3, seed=11)
    return _split(pairs, (users[pairs[:, 0]] * items[pairs[:, 1]]).sum(1) / 1.7 + 0.2 * _normal(len(pairs), seed=12))


def text(length=17):
    """Shuffled windows of letters from Python's help topics, of shape (n, length)."""
    letters = _encode(_english())
    windows = letters[: len(letters) // length * length].view(-1, length)
    windows = windows[torch.randperm(len(windows), generator=_generator(13))]
    return windows[:-500], windows[-500:]


def phrases(longest=32):
    """Shuffled phrases of the same text, of 3 to `longest` letters, filled up with PAD."""
    parts = [part[:longest] for part in re.split(r"[.,:;()\"] ?", _english()) if len(part) >= 3]
    rows = _encode("".join(part.ljust(longest, "\0") for part in parts)).view(-1, longest)
    rows = rows[torch.randperm(len(rows), generator=_generator(14))]
    return rows[:-500], rows[-500:]


def report(model, inputs, targets, loss=F.cross_entropy):
    """Print the trained model's held-out loss."""
    model.eval()
    with torch.no_grad():
        print("held-out loss", float(loss(model(inputs), targets)))


def _english():
    return " ".join(" ".join(topics.values()).lower().split()).encode("ascii", "ignore").decode()


def _encode(string):
    codes = torch.full((128,), VOCABULARY - 1)
    for code, (letter, _) in enumerate(Counter(_english()[::10]).most_common(VOCABULARY - 3), 2):
        codes[ord(letter)] = code
    codes[0] = PAD
    return codes[torch.frombuffer(bytearray(string, "ascii"), dtype=torch.uint8).long()]


def _split(x, y):
    return (x[:-1000], y[:-1000]), (x[-1000:], y[-1000:])


def _normal(*shape, seed):
    return torch.randn(shape, generator=_generator(seed))


def _generator(seed):
    return torch.Generator().manual_seed(seed)
