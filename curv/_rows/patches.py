"""A convolution's patches, which know the images that they are cut from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from curv._rows.factor import EVERYTHING, Factor

_CONVOLUTIONS: dict[int, Any] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_WEIGHT_GRADIENTS = {1: conv1d_weight, 2: conv2d_weight, 3: conv3d_weight}
# With fewer channels or positions than these, a matrix product of the copied patches is faster.
_FEWEST_CHANNELS, _FEWEST_POSITIONS = 16, 512


@dataclass(frozen=True)
class Window:
    groups: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # zeros at both ends of each axis
    positions: tuple[int, ...]

    @property
    def reach(self) -> list[int]:
        """From the kernel's first entry to its last, along each axis."""
        return [(kernel - 1) * dilation for kernel, dilation in zip(self.kernel, self.dilation, strict=True)]


class Patches(Factor):
    """What the kernel meets at each position. Torch's convolutions pad for themselves, so only `values` does."""

    def __init__(self, images: Tensor, window: Window) -> None:
        self.images, self.window = images, window

    @property
    def values(self) -> Tensor:
        window = self.window
        ends = [size for size in window.padding[::-1] for _ in range(2)]
        images = F.pad(self.images, ends) if any(ends) else self.images
        example, channel, *spatial = images.stride()
        within = (step * dilation for step, dilation in zip(spatial, window.dilation, strict=True))
        between = (step * stride for step, stride in zip(spatial, window.stride, strict=True))
        return images.as_strided(self.shape, (0, example, channel * self._channels, channel, *within, *between))

    @property
    def position_axes(self) -> int:
        return len(self.window.positions)

    @property
    def shape(self) -> Sequence[int]:
        return 1, self.images.shape[0], self.window.groups, self._channels, *self.window.kernel, *self.window.positions

    @property
    def dtype(self) -> torch.dtype:
        return self.images.dtype

    @property
    def _channels(self) -> int:
        """Of one group."""
        return self.images.shape[1] // self.window.groups

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "Patches":
        return Patches(self.images[examples], self.window)

    def moved(self, device: torch.device) -> "Patches":
        return Patches(self.images.to(device), self.window)

    def along(self, directions: Tensor) -> Tensor:
        window, images = self.window, self.images[:, : self._channels].to(directions.dtype)
        kernels = directions.T.unflatten(1, (-1, *window.kernel))
        convolve = _CONVOLUTIONS[len(window.kernel)]
        products = convolve(images, kernels, None, window.stride, window.padding, window.dilation)
        reached = ..., *map(slice, window.positions)
        return products[reached].flatten(2).mT

    def sq_norms(self, dtype: torch.dtype) -> Tensor:
        squares = self.images.to(dtype).square().unflatten(1, (self.window.groups, -1)).sum(2)
        return Patches(squares, self.window).matrices().sum(3)

    def can_convolve(self, other: Factor, dtype: torch.dtype) -> bool:
        """Whether torch's kernel for a weight's gradient takes the products with `other`. It is slow in float64."""
        window = self.window
        axes = zip(self.images.shape[2:], window.padding, window.reach, window.stride, strict=True)
        whole = tuple((size + 2 * padding - reach - 1) // stride + 1 for size, padding, reach, stride in axes)
        matches = other.shape[0] == 1 and other.positions == self.positions
        return dtype == torch.float32 and matches and whole == window.positions

    def is_quicker_convolved(self, other: Factor) -> bool:
        """For one product for each example, which takes a grouped convolution."""
        if prod(self.window.kernel) == 1:  # the patches are the images themselves
            return False
        is_wide = min(self._channels, other.width) >= _FEWEST_CHANNELS
        return self.positions >= _FEWEST_POSITIONS and (is_wide or self._narrows_to(other.width))

    def _narrows_to(self, channels: int) -> bool:
        """As the last layer of a model that makes images does."""
        is_smaller = channels * prod(self.images.shape[2:]) < self._channels * self.positions
        return channels < min(_FEWEST_CHANNELS, self._channels / 2) and is_smaller and set(self.window.stride) == {1}

    def scratch(self, other: Factor) -> int:
        """The numbers that `convolved` copies for each example, if it keeps them apart."""
        window, count = self.window, other.width * prod(self.images.shape[2:])
        return window.groups * count * prod(window.kernel) if self._narrows_to(other.width) else 0

    def convolved(self, other: Tensor, apart: bool) -> Tensor:
        """Σ_t other_t ⊗ patches_t, flat, for `other` of (n, G, L, T): of each example if `apart`, else their sum."""
        window, images = self.window, self.images.to(other.dtype)
        if apart and self._narrows_to(other.shape[2]):
            return self._from_patches_of(other, images).flatten()
        count = 1 if apart else len(images)
        images, other = images.reshape(count, -1, *images.shape[2:]), other.reshape(count, -1, *window.positions)
        shape, groups = (other.shape[1], self._channels, *window.kernel), images.shape[1] // self._channels
        gradient = _WEIGHT_GRADIENTS[len(window.kernel)]
        return gradient(images, shape, other, window.stride, window.padding, window.dilation, groups).flatten()

    def _from_patches_of(self, other: Tensor, images: Tensor) -> Tensor:
        """(n, G, L, channels, kernel), by sliding the narrow side backwards over the images."""
        window, (count, groups, width, _) = self.window, other.shape
        margins = tuple(reach - padding for reach, padding in zip(window.reach, window.padding, strict=True))
        backwards = replace(window, padding=margins, positions=images.shape[2:])
        patches = Patches(other.reshape(count, -1, *window.positions), backwards).matrices()[0]
        products = patches @ images.flatten(2).unflatten(1, (groups, -1)).mT
        return products.unflatten(2, (width, -1)).flip(3).mT
