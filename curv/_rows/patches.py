"""A convolution's patches, which know the images that they are cut from."""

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
    positions: tuple[int, ...]

    def over(self, images: Tensor) -> "Patches":
        """A view of what the kernel meets at each position. `images` are already padded."""
        example, channel, *spatial = images.stride()
        channels = images.shape[1] // self.groups
        shape = (1, len(images), self.groups, channels, *self.kernel, *self.positions)
        within = (step * dilation for step, dilation in zip(spatial, self.dilation, strict=True))
        between = (step * stride for step, stride in zip(spatial, self.stride, strict=True))
        strides = (0, example, channel * channels, channel, *within, *between)
        return Patches(images.as_strided(shape, strides), len(self.positions), images=images, window=self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Patches(Factor):
    images: Tensor
    window: Window

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the images, which a pickle would hold twice."""
        return Factor, (self.values, self.position_axes)

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "Patches":
        return self.window.over(self.images[examples])

    def moved(self, device: torch.device) -> "Patches":
        return self.window.over(self.images.to(device))

    def along(self, directions: Tensor) -> Tensor:
        window, images = self.window, self.images[:, : self.values.shape[3]].to(directions.dtype)
        kernels = directions.T.unflatten(1, (-1, *window.kernel))
        products = _CONVOLUTIONS[len(window.kernel)](images, kernels, None, window.stride, 0, window.dilation)
        reached = ..., *map(slice, window.positions)
        return products[reached].flatten(2).mT

    def sq_norms(self, dtype: torch.dtype) -> Tensor:
        squares = self.images.to(dtype).square().unflatten(1, (self.window.groups, -1)).sum(2)
        return self.window.over(squares).matrices().sum(3)

    def can_convolve(self, other: Factor, dtype: torch.dtype) -> bool:
        """Whether torch's kernel for a weight's gradient takes the products with `other`. It is slow in float64."""
        spans = zip(self.window.kernel, self.window.dilation, self.window.stride, self.images.shape[2:], strict=True)
        whole = tuple((size - (kernel - 1) * dilation - 1) // stride + 1 for kernel, dilation, stride, size in spans)
        matches = len(other.values) == 1 and other.positions == self.positions
        return dtype == torch.float32 and matches and whole == self.window.positions

    def is_quicker_convolved(self, other: Factor) -> bool:
        """For one product for each example, which takes a grouped convolution."""
        if prod(self.window.kernel) == 1:  # the patches are the images themselves
            return False
        is_wide = min(self.values.shape[3], other.width) >= _FEWEST_CHANNELS
        return self.positions >= _FEWEST_POSITIONS and (is_wide or self._narrows_to(other.width))

    def _narrows_to(self, channels: int) -> bool:
        """As the last layer of a model that makes images does."""
        is_smaller = channels * prod(self.images.shape[2:]) < self.values.shape[3] * self.positions
        return (
            channels < min(_FEWEST_CHANNELS, self.values.shape[3] / 2) and is_smaller and set(self.window.stride) == {1}
        )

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
        channels = self.values.shape[3]
        shape, groups = (other.shape[1], channels, *window.kernel), images.shape[1] // channels
        gradient = _WEIGHT_GRADIENTS[len(window.kernel)]
        return gradient(images, shape, other, window.stride, 0, window.dilation, groups).flatten()

    def _from_patches_of(self, other: Tensor, images: Tensor) -> Tensor:
        """(n, G, L, channels, kernel), by sliding the narrow side backwards over the images."""
        window, (count, groups, width, _) = self.window, other.shape
        margins = [size - positions for size, positions in zip(images.shape[2:], window.positions, strict=True)]
        padded = F.pad(other.reshape(count, -1, *window.positions), [m for m in margins[::-1] for _ in range(2)])
        patches = replace(window, positions=images.shape[2:]).over(padded).matrices()[0]
        products = patches @ images.flatten(2).unflatten(1, (groups, -1)).mT
        return products.unflatten(2, (width, -1)).flip(3).mT
