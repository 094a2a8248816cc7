"""The machine: which device, which dtype, and how much memory."""

import os
import re

import torch

from machinery.errors import UserError

GIB = 2**30


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise UserError(f"--device must be cpu, cuda or cuda:N, not {name}.")
    if name == "cpu":
        return torch.device(name)
    if not torch.cuda.is_available():
        raise UserError("this run is set up for a CUDA GPU, and PyTorch finds none. Use --preset cpu.")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"there is no GPU {index}, only {torch.cuda.device_count()}. Check --device or torchrun.")
    # Micro-batches come in every size; segments that can grow keep them from fragmenting the memory.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    torch.cuda.set_device(index)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours never repeat
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, and float16 overflows in these models."""
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device, cap_gb: float) -> float:
    cap = cap_gb * GIB or float("inf")
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), device)
        return min(free, cap)
    # Installed memory, not free memory: the plan, and so the run, should not change with what else is open.
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 * GIB
    return min(0.8 * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), cap)
