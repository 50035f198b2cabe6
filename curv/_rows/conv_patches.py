"""A convolution's input as a `Factor`: its patches (im2col), unfolded only when needed."""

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
_SHORT_RUN = 8  # up to this many positions along the last axis, patches are gathered by index


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution's hyperparameters. `positions` is the spatial shape of its output."""

    groups: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # zeros at both ends of each axis
    positions: tuple[int, ...]

    @property
    def reach(self) -> list[int]:
        """The distance from the dilated kernel's first entry to its last, along each axis."""
        return [(kernel - 1) * dilation for kernel, dilation in zip(self.kernel, self.dilation, strict=True)]


class Patches(Factor):
    """The patch of `images`, (n, channels, *spatial), under the kernel at each output position.

    `images` is stored unpadded, since torch's convolutions pad for themselves.
    """

    def __init__(self, images: Tensor, geometry: ConvGeometry) -> None:
        self.images, self.geometry = images, geometry

    @property
    def _padded(self) -> Tensor:
        ends = [size for size in self.geometry.padding[::-1] for _ in range(2)]
        return F.pad(self.images, ends) if any(ends) else self.images

    @property
    def values(self) -> Tensor:
        geometry, images = self.geometry, self._padded
        example, channel, *spatial = images.stride()
        within = (step * dilation for step, dilation in zip(spatial, geometry.dilation, strict=True))
        between = (step * stride for step, stride in zip(spatial, geometry.stride, strict=True))
        return images.as_strided(self.shape, (0, example, channel * self._channels, channel, *within, *between))

    @property
    def position_axes(self) -> int:
        return len(self.geometry.positions)

    @property
    def shape(self) -> Sequence[int]:
        return (
            1,
            self.images.shape[0],
            self.geometry.groups,
            self._channels,
            *self.geometry.kernel,
            *self.geometry.positions,
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.images.dtype

    @property
    def _channels(self) -> int:
        """Input channels per group."""
        return self.images.shape[1] // self.geometry.groups

    def take(self, stacks: slice = EVERYTHING, examples: slice = EVERYTHING) -> "Patches":
        return Patches(self.images[examples], self.geometry)

    def moved(self, device: torch.device) -> "Patches":
        return Patches(self.images.to(device), self.geometry)

    def matrices(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.geometry.positions[-1] > _SHORT_RUN or prod(self.geometry.kernel) == 1 or not self.images.is_cpu:
            return super().matrices(dtype)
        # A strided copy starts anew for each run along the last axis, so for short runs indexing is faster.
        images, geometry = self._padded, replace(self.geometry, groups=1, padding=(0,) * self.position_axes)
        pixels = torch.arange(prod(images.shape[2:]), device=images.device).view(1, 1, *images.shape[2:])
        index = Patches(pixels, geometry).values.flatten().expand(*images.shape[:2], -1)
        values = images.flatten(2).gather(2, index).view(*self.shape[:3], self.stored_width, self.positions)
        return values if dtype is None else values.to(dtype)

    def along(self, directions: Tensor) -> Tensor:
        geometry, images = self.geometry, self.images[:, : self._channels].to(directions.dtype)
        kernels = directions.T.unflatten(1, (-1, *geometry.kernel))
        convolve = _CONVOLUTIONS[len(geometry.kernel)]
        products = convolve(images, kernels, None, geometry.stride, geometry.padding, geometry.dilation)
        reached = ..., *map(slice, geometry.positions)
        return products[reached].flatten(2).mT

    def sq_norms(self, dtype: torch.dtype) -> Tensor:
        squares = self.images.to(dtype).square().unflatten(1, (self.geometry.groups, -1)).sum(2)
        return Patches(squares, self.geometry).matrices().sum(3)

    def can_convolve(self, other: Factor, dtype: torch.dtype) -> bool:
        """Whether torch's weight-gradient kernel can multiply these by `other`. It is slow in float64."""
        geometry = self.geometry
        axes = zip(self.images.shape[2:], geometry.padding, geometry.reach, geometry.stride, strict=True)
        whole = tuple((size + 2 * padding - reach - 1) // stride + 1 for size, padding, reach, stride in axes)
        matches = other.shape[0] == 1 and other.positions == self.positions
        return dtype == torch.float32 and matches and whole == geometry.positions

    def is_quicker_convolved(self, other: Factor) -> bool:
        """Whether a grouped convolution gives per-example gradients faster than unfolding does."""
        if prod(self.geometry.kernel) == 1:  # the patches are the images themselves
            return False
        is_wide = min(self._channels, other.width) >= _FEWEST_CHANNELS
        return self.positions >= _FEWEST_POSITIONS and (is_wide or self._narrows_to(other.width))

    def _narrows_to(self, channels: int) -> bool:
        """Whether the output has so few `channels` that unfolding it is cheaper than unfolding the input."""
        is_smaller = channels * prod(self.images.shape[2:]) < self._channels * self.positions
        return channels < min(_FEWEST_CHANNELS, self._channels / 2) and is_smaller and set(self.geometry.stride) == {1}

    def scratch(self, other: Factor) -> int:
        """The workspace of `convolved(apart=True)`, in elements per example."""
        geometry, count = self.geometry, other.width * prod(self.images.shape[2:])
        return geometry.groups * count * prod(geometry.kernel) if self._narrows_to(other.width) else 0

    def convolved(self, other: Tensor, apart: bool) -> Tensor:
        """The flat weight gradient for backprops `other`, (n, G, L, T): per example if `apart`, else summed."""
        geometry, images = self.geometry, self.images.to(other.dtype)
        if apart and self._narrows_to(other.shape[2]):
            return self._from_patches_of(other, images).flatten()
        count = 1 if apart else len(images)
        images, other = images.reshape(count, -1, *images.shape[2:]), other.reshape(count, -1, *geometry.positions)
        shape, groups = (other.shape[1], self._channels, *geometry.kernel), images.shape[1] // self._channels
        gradient = _WEIGHT_GRADIENTS[len(geometry.kernel)]
        return gradient(images, shape, other, geometry.stride, geometry.padding, geometry.dilation, groups).flatten()

    def _from_patches_of(self, other: Tensor, images: Tensor) -> Tensor:
        """Per-example gradients (n, G, L, channels, kernel), by unfolding `other` instead of `images`."""
        geometry, (count, groups, width, _) = self.geometry, other.shape
        margins = tuple(reach - padding for reach, padding in zip(geometry.reach, geometry.padding, strict=True))
        backwards = replace(geometry, padding=margins, positions=images.shape[2:])
        patches = Patches(other.reshape(count, -1, *geometry.positions), backwards).matrices()[0]
        products = patches @ images.flatten(2).unflatten(1, (groups, -1)).mT
        return products.unflatten(2, (width, -1)).flip(3).mT
