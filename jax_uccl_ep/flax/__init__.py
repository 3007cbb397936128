"""A mixture-of-experts layer for Flax NNX. It needs the `flax` extra."""

try:
    from jax_uccl_ep.flax._moe import Aux, MoE
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ImportError('jax_uccl_ep.flax needs Flax: run `pip install ".[flax]"`') from error

__all__ = ["Aux", "MoE"]
