"""Device detection, and CPU and memory settings."""

import ctypes
import os
import platform
import re

import torch

from .errors import InputError

MAX_LOADER_WORKERS = 8


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or get_default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {name!r}. Omit `device`, or pass `device=cpu`. ({error})") from None


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device has fast bfloat16 instructions. Without AMX, Intel's are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_intel = re.search("Intel|Xeon", str(capabilities.get("cpu_name")))
    return device.type == "cpu" and bool(capabilities.get("amx_bf16" if is_intel else "avx512_bf16"))


def count_usable_cores() -> int:
    """Count the cores in this process's affinity mask, which a cluster scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_loader_worker_count(device: torch.device) -> int:
    """Return the default count of data loader workers. On a CPU the model needs every core."""
    cores = count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(0, min(MAX_LOADER_WORKERS, cores - 1))


def disable_malloc_trim() -> None:
    """Make glibc retain freed memory for reuse, for the rest of this process.

    Otherwise each training step on a CPU returns its gradients and activations to the system, and the next step
    pays a page fault for every 4 kB of them.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
