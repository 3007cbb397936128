"""The layer as a Flax Linen module."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

import jax_uccl_ep as ep
from jax_uccl_ep.extend import Capacity
from jax_uccl_ep.flax import _config, _layer

__all__ = ["MoE"]

_STATE = "balancing"


class MoE(nn.Module):
    """The Linen form of `jax_uccl_ep.flax.MoE`, which describes the options.

    It takes global arrays. Its parameters have the same names, and are boxed in `nn.Partitioned`,
    with any logical axis names that the layer was given. It looks for its mesh and the rules for
    those names each time that it is called.
    A `Sigmoid` router's `bias` is in the collection "balancing".
    """

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    _: dataclasses.KW_ONLY
    group: ep.Group | _config.AxisName = None
    axis_name: _config.AxisName = None
    router: _config.Router = _config.DEFAULT_ROUTER
    shared_intermediate: int = 0
    tensor_axis: _config.AxisName = None
    fsdp_axis: _config.AxisName = None
    batch_axis: _config.AxisName = None
    grouped_matmul: _config.GroupedMatmul = ep.grouped_matmul
    capacity: Capacity | None = None
    align: int = 1
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto"
    wire_dtype: Any = None
    token_spec: jax.sharding.PartitionSpec | None = None
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: jax.nn.initializers.Initializer = _config.DEFAULT_INIT

    @nn.compact
    def __call__(
        self, x: jax.Array, *, mask: Any = None, expert_ids: Any = None, weights: Any = None
    ) -> tuple[jax.Array, _layer.Aux]:
        """Returns the outputs and an `Aux`, for the same arguments as the NNX layer takes."""
        config = _config.Config.among(vars(self))
        # `nn.logical_to_mesh` replicates along a name that has no rule, as the mesh's own have not.
        given = {
            config.group.axes: self.axis_name or self.group,
            config.tensor_axes: self.tensor_axis,
            config.fsdp_axes: self.fsdp_axis,
        }
        logical = {axes: name for axes, name in given.items() if axes and isinstance(name, str)}

        def draw(parameter: _config.Parameter, key: jax.Array) -> Any:
            names: Any = tuple(map(logical.get, parameter.spec.axes, parameter.names))
            return nn.Partitioned(config.draw(parameter, self.kernel_init, key), names)

        params = {}
        for name, parameter in config.parameters.items():
            value: Any = self.param(name, functools.partial(draw, parameter), unbox=False)
            # Flax's unboxing adds a sharding constraint, which fails on an Explicit mesh.
            params[name] = value.value if isinstance(value, nn.Partitioned) else value
        if config.has_bias:
            params["bias"] = self.variable(_STATE, "bias", config.zero_bias).value
        return _layer.apply(config, params, x, mask, expert_ids, weights)

    def update_bias(self, counts: jax.Array, rate: Any = 1e-3) -> None:
        """Moves the bias as the NNX layer does. The collection "balancing" must be mutable."""
        _config.require_bias(self.router)
        bias = ep.routers.update_bias(self.get_variable(_STATE, "bias"), counts, rate)
        self.put_variable(_STATE, "bias", bias)
