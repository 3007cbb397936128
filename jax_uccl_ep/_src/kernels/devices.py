"""Chooses the kernels for a device, and opens a GPU or the SIMT executor that emulates one."""

from pathlib import Path
from typing import Any

from jax_uccl_ep._src.core import environment
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.kernels.tuned import Installed

VENDORS = ("cuda", "rocm")

# The executor's deadline is later than the kernels' own, so it only catches a wait that has none.
_EXECUTOR_GRACE_SECONDS = 10.0


def vendor_of(device: Any) -> str | None:
    """Returns "cuda" or "rocm", or None if the device is not a GPU of either."""
    if device.platform not in ("gpu", *VENDORS):
        return None
    # JAX calls both platforms "gpu", and a compile-only device shows its vendor only in its kind.
    version = device.client.platform_version if hasattr(device, "client") else ""
    described = f"{device.platform} {version} {device.device_kind}".lower()
    words = {"cuda": "cuda", "nvidia": "cuda", "rocm": "rocm", "amd": "rocm"}
    return next((vendor for word, vendor in words.items() if word in described), None)


def library(vendor: str) -> Path:
    return Path(native.__file__).with_name(f"libuccl_ep_{vendor}.so")


def why_not_built(vendor: str) -> str:
    if library(vendor).exists():
        return ""
    return (
        f"this build has no {vendor} kernels: install again with "
        f"{'nvcc' if vendor == 'cuda' else 'hipcc'} on PATH and UCCL_EP_{vendor.upper()}=ON"
    )


def kernels_for(backend: str, device: Any) -> str:
    """Returns which native kernels run on `device`: "cpu", "simt", "cuda" or "rocm"."""
    if device.platform == "cpu":
        return "simt" if backend == "simt" else "cpu"
    if backend == "simt":
        raise ValueError(
            f"Group: backend='simt' runs the GPU kernels on CPUs, so it needs a mesh of "
            f"jax.devices('cpu'), got {device.platform} devices"
        )
    if (vendor := vendor_of(device)) is None:
        raise ValueError(
            f"Group: there are no kernels for {device.platform} devices: pass backend='xla' to "
            f"run on XLA's collectives"
        )
    return vendor


def on_device(kernels: str) -> bool:
    """Returns whether these are the GPU kernels, which the SIMT executor runs too."""
    return kernels != "cpu"


def is_sequenced(kernels: str) -> bool:
    """Returns whether this library's sequencer orders the calls. On a GPU the stream does."""
    return environment.executor_order() == "sequencer" if kernels == "simt" else kernels == "cpu"


def open_device(
    kernels: str, device: Any, timeout: float, tuned: Installed | None = None
) -> native.Device | None:
    if kernels == "cpu":
        return None
    if kernels == "simt":
        limit = timeout + _EXECUTOR_GRACE_SECONDS
        return native.simt_device(device.id, timeout=limit, **environment.executor())
    if lack := why_not_built(kernels):
        raise ValueError(f"Group: {lack}, or pass backend='xla' to run on XLA's collectives")
    if tuned and tuned.gpu_library:
        try:
            return native.open_device(str(tuned.gpu_library), device.local_hardware_id)
        except RuntimeError as error:  # The toolkit or the driver may have changed since.
            tuned.give_up_gpu_library(error)
    return native.open_device(str(library(kernels)), device.local_hardware_id)
