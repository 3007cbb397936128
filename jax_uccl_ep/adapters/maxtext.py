"""Puts `jax_uccl_ep.moe` in place of MaxText's sparse MoE block, with no edit to MaxText.

Only `RoutedMoE.sparse_matmul` is replaced. The parameters, the router, the auxiliary losses and the
activations are MaxText's own.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jax_uccl_ep as ep
from jax_uccl_ep.adapters._coverage import refuse_options, require_version
from jax_uccl_ep.extend import Capacity, checks

_VERSIONS = ("0.2.7",)
_DEFAULT_CAPACITY = ep.CapacityFactor(1.25)
_UNCOVERED_OPTIONS = (
    # With these, MaxText never calls the method that is replaced.
    "te_moe_block",
    "use_batch_split_schedule",
    "use_lineage",
    "use_m3_model",
    # These quantise the experts or the tokens.
    "quantization",
    "moe_quantize_combine_bwd_method",
    "moe_quantize_combine_fwd_method",
    "moe_quantize_dispatch_bwd_method",
    "moe_quantize_dispatch_fwd_method",
    "moe_quantize_token_all_gather",
    # These store or place the experts in another way.
    "enable_diloco",
    "expert_replicas_per_device",
    "moe_flat_fsdp_weights",
    "moe_use_fused_gmm3d",
    "prefetch_fsdp_weights",
    "shard_exp_on_fsdp",
    "use_2d_fsdp_sharding",
    # These ask for further results.
    "defer_small_all_reduces",
    "log_required_ragged_buffer_factor",
    "moe_log_max_load_ratio",
)

_Axes = tuple[str, ...]


def install(
    *,
    capacity: Capacity = _DEFAULT_CAPACITY,
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
    wire_dtype: Any = None,
) -> None:
    """Makes MaxText's sparse MoE blocks use `moe`, for the rest of the process.

    Call it before MaxText makes its model. The blocks use the shared group for MaxText's mesh and
    expert axis. An option that the adapter does not cover then raises a `NotImplementedError`.

    Args:
      capacity: The rows per rank in each round, as for `moe`. No token is dropped at any capacity.
      mode: As for `moe`.
      wire_dtype: As for `moe`. Sending the tokens as FP8 changes the results.

    Raises:
      ImportError: If MaxText is missing, or is a release that the adapter does not cover.
    """
    require_version("maxtext", _VERSIONS)
    from maxtext.layers import moe
    from maxtext.utils import model_creation_utils

    options = {"capacity": capacity, "mode": mode, "wire_dtype": wire_dtype}
    moe.RoutedMoE.sparse_matmul = functools.partialmethod(_sparse_matmul, moe_options=options)
    if not hasattr(model_creation_utils.create_model, "_checks_options"):
        model_creation_utils.create_model = _checking_options(model_creation_utils.create_model)
    jax.clear_caches()


def _checking_options(create_model: Callable[..., Any]) -> Callable[..., Any]:
    """Checks each MoE model as it is made, since some options would bypass the adapter."""

    @functools.wraps(create_model)
    def checked(config: Any, *arguments: Any, **options: Any) -> Any:
        if config.num_experts > 1:
            refuse_options("MaxText", _uncovered_options(config))
        return create_model(config, *arguments, **options)

    vars(checked)["_checks_options"] = True
    return checked


def _uncovered_options(config: Any) -> dict[str, object]:
    """Maps each option that the adapter does not cover to whether `config` uses it."""
    may_drop = config.moe_dropless_fallback not in ("step", "layer")
    conditions = {
        **{name: getattr(config, name) for name in _UNCOVERED_OPTIONS},
        "sparse_matmul": not config.sparse_matmul,
        "attention": config.attention in ("vllm_rpa", "vllm_batched_rpa"),
        "ragged_buffer_factor": may_drop and config.ragged_buffer_factor > 0,
        "eval_ragged_buffer_factor": may_drop and config.eval_ragged_buffer_factor > 0,
        # MaxText would compute the balance loss on each chunk of a sequence.
        "num_moe_token_chunks": config.num_moe_token_chunks > 1 and config.load_balance_loss_weight,
    }
    return {_as_written(config, name): used for name, used in conditions.items()}


def _as_written(config: Any, name: str) -> str:
    value = getattr(config, name)
    return f"{name}={value.value if isinstance(value, enum.Enum) else value}"


class _Layout(NamedTuple):
    """The mesh axes that cut each dimension inside the block."""

    batch: _Axes
    sequence: _Axes
    experts: _Axes
    tensor: _Axes  # These cut the width inside an expert, and the width of the result.


class _Choices(NamedTuple):
    """The inputs of MaxText's router, each of which leads with `[batch, sequence]` or is None."""

    gate_logits: jax.Array
    pre_bias_logits: jax.Array | None
    input_ids: jax.Array | None
    forced_routed_experts: jax.Array | None
    token_mask: jax.Array | None


class _Experts(NamedTuple):
    """The experts' matrices and optional biases, or their shardings."""

    gate: Any
    up: Any
    down: Any
    gate_bias: Any
    up_bias: Any
    down_bias: Any


def _sparse_matmul(
    layer: Any,
    inputs: jax.Array,
    gate_logits: jax.Array,
    pre_bias_logits: jax.Array | None,
    *parameters: Any,
    input_ids: jax.Array | None = None,
    forced_routed_experts: jax.Array | None = None,
    token_mask: jax.Array | None = None,
    moe_qwag_weight_amax: Any = None,
    fold_expert_scale: bool = False,
    moe_options: dict[str, Any],
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Returns a `RoutedMoE`'s output, its balance loss, and the update of its router's bias."""
    from maxtext.layers import moe

    config, layout = layer.config, _layout(layer, inputs.shape)
    quantised = layer.quant is not None or moe_qwag_weight_amax is not None
    refuse_options(
        "MaxText",
        {
            **_uncovered_options(config),
            "quantised experts": quantised or moe.qpl.get_current_rule("gmm") is not None,
            f"mesh_axes without {layout.experts}": not set(layout.experts) <= {*layer.mesh.shape},
        },
    )
    group = ep.shared_group(layer.mesh, layout.experts)
    choices = _Choices(gate_logits, pre_bias_logits, input_ids, forced_routed_experts, token_mask)
    # Gemma 4 scales each expert's weight, unless MaxText has put that scale into the matrices.
    has_scale = layer.per_expert_scale is not None and not fold_expert_scale
    scale = layer.per_expert_scale[...] if has_scale else None

    def on_rank(x: jax.Array, choices: _Choices, experts: _Experts, scale: Any, rngs: Any) -> Any:
        weights, ids = layer.get_topk(
            **choices._asdict(),
            rngs=rngs,
            per_expert_scale=scale,
            fold_expert_scale=fold_expert_scale,
        )
        ids = jnp.where(moe.valid_expert_mask(ids, layer.num_experts), ids, -1)
        if config.decoder_block == moe.ctypes.DecoderBlockType.LLAMA4:
            # Llama 4 has one expert for each token, and weights its input instead of its output.
            x, weights = (x * jax.nn.sigmoid(weights.astype(jnp.float32))).astype(x.dtype), None
        y = ep.moe(
            x,
            ids,
            weights,
            functools.partial(_feed_forward, layer.apply_ffn_activation, layout.tensor),
            experts,
            group=group,
            num_experts=layer.num_experts,
            zero_padding=False,  # `grouped_matmul` reads no unused row.
            **moe_options,
        )
        token_axes = layout.batch + layout.sequence
        counts = moe.calculate_expert_counts(ids, layer.num_experts, token_axes)
        return y.astype(layer.dtype), ids, counts

    tokens, result = (
        P(layout.batch, layout.sequence),
        P(layout.batch, layout.sequence, layout.tensor),
    )
    specs = (tokens, tokens, _expert_specs(layout), P())
    operands = (inputs, choices, _experts(layer, *parameters), scale)
    x, choices, experts, scale = jax.tree.map(functools.partial(_shard, layer), specs, operands)
    y, ids, counts = jax.shard_map(
        on_rank,
        mesh=layer.mesh,
        in_specs=(*specs, P()),
        out_specs=(result, tokens, P()),
        check_vma=False,  # A batch that is too small to cut is the same on the ranks of a slice.
    )(x, choices, experts, scale, layer.rngs if config.use_random_routing else None)
    y = layer._maybe_shard_with_pspec(y, _activation_spec(layer, y.shape))
    return y, _balance_loss(layer, choices, ids), _bias_update(layer, counts)


def _activation_spec(layer: Any, shape: tuple[int, ...]) -> P:
    """Returns MaxText's sharding of the block's output, without the axes that do not divide it."""
    names = ("activation_batch", "activation_norm_length_routed", "activation_embed_routed")
    dimensions = []
    for size, wanted in zip(shape, layer._logical_to_mesh_axes(names).partitions, strict=True):
        axes: _Axes = ()
        for axis in checks.axis_names(wanted):
            if size % math.prod(layer.mesh.shape[a] for a in (*axes, axis)) == 0:
                axes += (axis,)
        dimensions.append(axes)
    return P(*dimensions)


def _layout(layer: Any, shape: tuple[int, ...]) -> _Layout:
    batch, sequence, _ = map(checks.axis_names, _activation_spec(layer, shape).partitions)
    experts = checks.axis_names(layer._expert_parallelism_name)
    inner = checks.axis_names(layer._logical_to_mesh_axes(("mlp_no_fsdp",)).partitions[0])
    # Devices can add up their parts of a product only if they have the same rows.
    tensor = tuple(axis for axis in inner if axis not in batch + sequence + experts)
    return _Layout(batch, sequence, experts, tensor)


def _experts(layer: Any, gate: jax.Array, up: jax.Array | None, *others: Any) -> _Experts:
    if up is None:  # With `moe_unsliced_prefused_wi`, one array holds both.
        gate, up = jnp.split(gate, 2, axis=-1)
    experts = jax.tree.map(lambda array: array.astype(layer.dtype), _Experts(gate, up, *others))
    if layer.config.scan_layers and jnp.dtype(layer.weight_dtype) == jnp.dtype(layer.dtype):
        # With no cast in its way, XLA would gather all the layers' FSDP shards before the scan.
        return lax.optimization_barrier(experts)
    return experts


def _expert_specs(layout: _Layout) -> _Experts:
    """No spec names an FSDP axis, so the parameters are gathered over those on the way in."""
    inward, bias = P(layout.experts, None, layout.tensor), P(layout.experts, layout.tensor)
    return _Experts(inward, inward, P(layout.experts, layout.tensor, None), bias, bias, bias)


def _shard(layer: Any, spec: P, tree: Any) -> Any:
    return jax.tree.map(lambda array: layer._maybe_shard_with_pspec(array, spec), tree)


def _feed_forward(
    activation: Callable[[jax.Array, jax.Array], jax.Array],
    tensor_axes: _Axes,
    experts: _Experts,
    rows: Any,
    routing: ep.Routing,
) -> jax.Array:
    """Runs one rank's experts. The values have the names that MaxText's remat policies save."""

    def finish(product: jax.Array, bias: jax.Array | None, *names: str) -> jax.Array:
        if bias is not None:
            in_use = (routing.expert_index >= 0)[:, None]
            product += jnp.where(in_use, bias[routing.expert_index], 0)
        return functools.reduce(checkpoint_name, names, product)

    def multiply(rows: jax.Array, matrices: jax.Array) -> jax.Array:
        return ep.grouped_matmul(rows, matrices, routing.group_sizes)

    rows = checkpoint_name(
        rows.dequantise() if isinstance(rows, ep.Fp8Rows) else rows, "moe_x_sorted"
    )
    gate = finish(multiply(rows, experts.gate), experts.gate_bias, "mlpwi_0", "moe_mlpwi_0")
    up = finish(multiply(rows, experts.up), experts.up_bias, "moe_mlpwi_1")
    out = multiply(activation(gate, up), experts.down)
    if tensor_axes:  # Summing here leaves each tensor shard only its own columns to send back.
        out = lax.psum_scatter(out, tensor_axes, scatter_dimension=1, tiled=True)
    return finish(out, experts.down_bias, "mlpwo", "moe_mlpwo")


def _balance_loss(layer: Any, choices: _Choices, ids: jax.Array) -> jax.Array | None:
    """Returns MaxText's loss for the whole batch, as its dense path does."""
    from maxtext.layers import moe

    if layer.config.load_balance_loss_weight <= 0 or layer.is_hash_routing:
        return None
    scores = choices.gate_logits if choices.pre_bias_logits is None else choices.pre_bias_logits
    if moe.uses_megatron_seq_aux_loss(layer.config):
        return layer.megatron_seq_aux_loss(scores, token_mask=choices.token_mask)
    probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(layer.dtype)
    return layer.load_balance_loss(ids, probabilities, token_mask=choices.token_mask)


def _bias_update(layer: Any, counts: jax.Array) -> jax.Array | None:
    from maxtext.layers import moe

    config = layer.config
    if not layer.should_update_load_balance():
        return None
    if config.gradient_accumulation_steps > 1 or config.using_pipeline_parallelism:
        return counts  # MaxText's trainer sums the microbatches' counts, and then makes the update.
    rate = config.routed_bias_update_rate
    return moe.load_balance_updates_from_counts(counts, layer.num_experts, rate)
