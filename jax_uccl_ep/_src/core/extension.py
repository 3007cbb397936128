"""Loads the compiled module, and says what to do if it is missing or stale."""

_ABI_VERSION = 15

try:
    import jax_uccl_ep._native as native
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_uccl_ep's compiled module is not installed for this Python: "
        "run `pip install .` in the checkout"
    ) from error

if native.ABI_VERSION != _ABI_VERSION:
    raise ImportError(
        f"{native.__file__} has interface version {native.ABI_VERSION}, but these sources need "
        f"{_ABI_VERSION}: run `pip install .` again"
    )

__all__ = ["native"]
