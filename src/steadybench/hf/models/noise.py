"""Random tensors at the speed of a copy.

Drawing a billion normal numbers takes many seconds. A million are drawn instead, and each tensor is filled with that
pool again and again, from a start of its own. The pool's length is prime, so no two rows of a matrix are the same.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import torch

_POOL = 1_048_573


class Noise:
    def __init__(self, seed: int) -> None:
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)

    def tensor(self, name: str, shape: torch.Size, std: float, dtype: torch.dtype) -> torch.Tensor:
        """Memory of its own, every byte written. The same name gives the same numbers, whatever the dtype."""
        flat = torch.empty(shape.numel(), dtype=dtype)
        start = zlib.crc32(name.encode()) % _POOL
        length = min(len(flat), _POOL)
        first = self._pool[start : start + length]
        flat[:length] = torch.cat((first, self._pool[: length - len(first)])).mul_(std)
        rounds = len(flat) // _POOL
        if rounds:
            flat[_POOL : rounds * _POOL].view(-1, _POOL).copy_(flat[:_POOL])
            flat[rounds * _POOL :] = flat[: len(flat) - rounds * _POOL]
        return flat.view(shape)


@dataclass
class Undrawn:
    """A tensor that is made only when it is read. It answers transformers' loader as a slice of a safetensors file."""

    noise: Noise
    name: str
    shape: torch.Size
    std: float
    dtype: torch.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        whole = self.noise.tensor(self.name, self.shape, self.std, self.dtype)
        part = whole[index]
        return whole if part.shape == whole.shape else part.clone()  # a rank's shard must not keep the rest alive
