"""With this folder on PYTHONPATH, bitsandbytes takes any CPU for one with AVX-512 BF16.

Only two functions of its native library are replaced: the check, and the kernel that needs those instructions.
"""

import ctypes
import importlib.machinery
import sys


def _tensor(pointer, dtype, *shape):
    import torch

    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(pointer.value), dtype=dtype).view(shape)


def _gemv_nf4(m, n, k, inputs, packed, scales, out, block, *strides):
    import torch
    from bitsandbytes.functional import get_4bit_type

    m, n, k, block = m.value, n.value, k.value, block.value
    with torch.utils._python_dispatch._disable_current_modes():  # as a native kernel, it is hidden from them
        pairs = _tensor(packed, torch.uint8, n * k // 64, 32)
        codes = torch.cat([pairs & 15, pairs >> 4], 1).view(n // 32, k // 2, 32, 2).transpose(1, 2).reshape(n, k)
        scale = _tensor(scales, torch.bfloat16, k // block, n).T.repeat_interleave(block, 1)
        weight = get_4bit_type("nf4", "cpu")[codes.long()] * scale
        _tensor(out, torch.bfloat16, m, n).copy_(_tensor(inputs, torch.bfloat16, m, k).float() @ weight.T)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            library = sys.modules["bitsandbytes.cextension"].lib
            if not library.has_avx512bf16_cpu():
                library.has_avx512bf16_cpu = lambda: True
                library.gemv_4bit_inference_cpu_nf4_bf16 = _gemv_nf4
            return importlib.machinery.PathFinder.find_spec(name, path)
        return None


sys.meta_path.insert(0, _Finder)
