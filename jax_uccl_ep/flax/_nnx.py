"""The layer as a Flax NNX module."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

import jax_uccl_ep as ep
from jax_uccl_ep.extend import Capacity
from jax_uccl_ep.flax import _config, _layer


class BalancingBias(nnx.Variable):
    """A `Sigmoid` router's float32 bias. It is not an `nnx.Param`, so optimisers skip it."""


class MoE(nnx.Module):
    """Sends each token to `top_k` SwiGLU experts, and sums their outputs by the router's weights.

        expert(x) = (silu(x @ w_gate[e]) * (x @ w_up[e])) @ w_down[e]

    It never drops a token. It takes global arrays of any leading shape, or one rank's inside
    `shard_map`. Its parameters are made sharded, and carry that sharding as metadata. Wherever it
    takes the name of a mesh axis, it also takes a name from Flax's `logical_axis_rules`.

    Args:
      hidden: H, the width of a token.
      intermediate: I, the width inside an expert.
      num_experts: E, the number of experts, a multiple of the group's size.
      top_k: K, the number of experts that each token is sent to.
      group: The ranks that hold the experts, as for `ep.dispatch`.
      axis_name: As for `ep.dispatch`. The mesh is that of the context in which the layer is made.
      rngs: The random keys that initialise the parameters.
      router: One of `ep.routers`, or any hashable function like them. A `Sigmoid` gives the layer a
        balancing `bias`.
      shared_intermediate: The summed width of the shared experts, which every token goes through.
      tensor_axis: Mesh axes that shard I, in storage and in compute.
      fsdp_axis: Mesh axes that shard H in storage. The weights are gathered for each call.
      batch_axis: Inside `shard_map`, the manual axes that shard the batch, besides the expert and
        FSDP axes. `Aux` is summed over them. By default those along which the tokens vary and
        no parameter does. Under `check_vma=False` that is unknown, so `Aux` needs this option.
      grouped_matmul: `grouped_matmul(rows, w, group_sizes)` on one rank, like `lax.ragged_dot`.
      capacity: The rows of a round, as for `ep.moe`. By default 1.25 times the mean. A small batch
        gets up to 512: twice the mean on CPUs, and elsewhere the worst case. On GPUs a call that is
        not differentiated gets the worst case if that takes up to 2 GiB, so the host never waits.
      align: As for `ep.dispatch`.
      mode: As for `ep.dispatch`.
      wire_dtype: As for `ep.dispatch`. The router and shared experts see unquantised tokens.
      token_spec: As for `ep.dispatch`, with `fsdp_axis` added and `tensor_axis` left out.
      dtype: The dtype that the experts compute in, by default the input's. The router's is float32.
      param_dtype: The dtype in which the parameters are stored.
      kernel_init: The initialiser, which is called for one expert's matrix at a time.

    Attributes:
      w_router: `[H, E]`. With a `Sigmoid` router there is also a `bias` of shape `[E]`.
      w_gate: `[E, H, I]`. With shared experts there is also a `shared_gate`, with no E axis.
      w_up: `[E, H, I]`, and likewise `shared_up`.
      w_down: `[E, I, H]`, and likewise `shared_down`.
    """

    w_router: nnx.Param
    w_gate: nnx.Param
    w_up: nnx.Param
    w_down: nnx.Param

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        group: ep.Group | _config.AxisName = None,
        axis_name: _config.AxisName = None,
        rngs: nnx.Rngs,
        router: _config.Router = _config.DEFAULT_ROUTER,
        shared_intermediate: int = 0,
        tensor_axis: _config.AxisName = None,
        fsdp_axis: _config.AxisName = None,
        batch_axis: _config.AxisName = None,
        grouped_matmul: _config.GroupedMatmul = ep.grouped_matmul,
        capacity: Capacity | None = None,
        align: int = 1,
        mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
        wire_dtype: Any = None,
        token_spec: jax.sharding.PartitionSpec | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: jax.nn.initializers.Initializer = _config.DEFAULT_INIT,
    ) -> None:
        self._config = config = _config.Config.among(locals())
        # `load_moe` sets this to the checkpoint's `model_type`.
        self._architecture: str | None = None
        self.hidden, self.intermediate = hidden, intermediate
        self.num_experts, self.top_k = num_experts, top_k
        self.group = config.group

        def metadata(parameter: _config.Parameter) -> dict[str, Any]:
            mesh = config.group.mesh
            return {"out_sharding": parameter.names, "mesh": mesh, "eager_sharding": False}

        for name, parameter in config.parameters.items():
            value = config.draw(parameter, kernel_init, rngs.params())
            setattr(self, name, nnx.Param(value, **metadata(parameter)))
        if config.has_bias:
            self.bias = BalancingBias(config.zero_bias(), **metadata(config.bias))

    def __call__(
        self, x: jax.Array, *, mask: Any = None, expert_ids: Any = None, weights: Any = None
    ) -> tuple[jax.Array, _layer.Aux]:
        """Returns the `[..., H]` outputs, and an `Aux` with the routing's losses and statistics.

        Args:
          x: `[..., H]` tokens of width H. On an Explicit mesh the output is sharded like them.
          mask: `[...]`, false for padding. Such a token is not sent or counted, and gives zeros.
          expert_ids: `[..., K]`, each token's K experts, in place of the router's choice.
          weights: `[..., K]` for those ids. By default the router's weights for them.
        """
        params = {name: getattr(self, name)[...] for name in self._config.variables}
        return _layer.apply(self._config, params, x, mask, expert_ids, weights)

    def update_bias(self, counts: jax.Array, rate: Any = 1e-3) -> None:
        """Moves the bias a step towards an even load. Call it once for each optimiser step.

        Args:
          counts: `aux.counts`, summed over the step's microbatches. L stacked layers have L rows.
          rate: The size of the step.
        """
        _config.require_bias(self._config.router)
        self.bias.set_value(ep.routers.update_bias(self.bias[...], counts, rate))
