"""Computes the layer as a pure function of its options and parameters, for both NNX and Linen."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep import extend, grouped_matmul, routers
from jax_uccl_ep.extend import Placement, Spec, checks, vary, varying_axes
from jax_uccl_ep.flax import _experts
from jax_uccl_ep.flax._config import Axes, Config, with_auto_axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """The auxiliary losses and routing statistics of a call, over unmasked tokens on all ranks.

    Inside `shard_map`, the layer's `batch_axis` says which devices' tokens those are.

    Attributes:
      balance_loss: 1 for an even load. Add a small multiple, such as 0.01, to the loss.
      z_loss: The mean square of the logits' logsumexp. A usual multiple is 0.001.
      counts: `[E]` int32, how often each of the E experts was chosen.
      expert_ids: `[..., K]` int32, each token's K experts, or -1 if it is masked.
    """

    balance_loss: jax.Array
    z_loss: jax.Array
    counts: jax.Array
    expert_ids: jax.Array

    @property
    @jax.jit  # Outside `jit`, the constant below would trip `jax.transfer_guard`.
    def load(self) -> jax.Array:
        """`[E]` float32, each expert's share of `counts`."""
        counts = self.counts.astype(jnp.float32)
        return counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)


jax.export.register_pytree_node_serialization(
    Aux,
    serialized_name="jax_uccl_ep.flax.Aux",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, children: Aux(*children),
)


@jax.tree_util.register_pytree_node_class
class _AuxWithoutSums(Aux):
    """The `Aux` of a layer that cannot tell which axes to sum over. Reading a sum is an error."""

    def __init__(self, expert_ids: jax.Array, unknown: Axes) -> None:
        vars(self).update(expert_ids=expert_ids, _unknown=unknown)

    def _refuse(self) -> NoReturn:
        axes = vars(self)["_unknown"]
        raise ValueError(
            f"MoE: under check_vma=False it cannot tell whether the mesh axes {axes} cut its batch "
            f"or hold other layers, as pipeline stages do, so it cannot sum Aux. Give it "
            f"batch_axis={axes} if they cut the batch, or batch_axis=() if none does"
        )

    def __repr__(self) -> str:
        return f"Aux(expert_ids={self.expert_ids!r})"

    balance_loss = z_loss = counts = property(_refuse)
    tree_flatten = tree_unflatten = _refuse


class _Tokens(NamedTuple):
    """The inputs of a call. Each has the tokens' leading axes and one more, or is None."""

    x: jax.Array
    mask: Any
    expert_ids: Any
    weights: Any


def apply(
    config: Config, params: dict[str, Any], x: Any, mask: Any, expert_ids: Any, weights: Any
) -> tuple[jax.Array, Aux]:
    """Runs the layer. `params` has a value for each name in `config.variables`."""
    extend.require_open("MoE", config.group)
    x = checks.float_array("MoE: x", x)
    if x.ndim < 2 or x.shape[-1] != config.hidden:
        raise ValueError(f"MoE: x must have shape [T, ..., {config.hidden}], got {list(x.shape)}")
    if mask is not None:
        mask = checks.mask("MoE: mask", mask, x.shape[:-1])[..., None]
    if expert_ids is not None:
        expert_ids = checks.expert_ids("MoE: expert_ids", expert_ids)
        checks.token_leaves("MoE: x", x, expert_ids.shape[:-1])
        weights = checks.weights("MoE: weights", weights, expert_ids)
    elif weights is not None:
        raise ValueError("MoE: weights were given without the expert_ids that they belong to")
    here, tokens = _placement(config, x), _Tokens(x, mask, expert_ids, weights)
    batch_axes, unknown = _manual_batch_axes(config, here, tokens, params)
    router, matmul = uses = _weakly(config.router), _weakly(config.grouped_matmul)
    weak = dataclasses.replace(config, router=router, grouped_matmul=matmul)
    jitted = extend.cached_jit(config.group, _apply, weak, here, batch_axes, uses=uses)
    y, aux = jitted(params, tokens)
    return y, _AuxWithoutSums(aux.expert_ids, unknown) if unknown else aux


def _weakly(function: Any) -> Any:
    """Keeps compiled programs from holding a user's closure. A dataclass is only a value."""
    if function is grouped_matmul or dataclasses.is_dataclass(function):
        return function
    try:
        return extend.WeakFunction(function)
    except TypeError:  # Python has no weak references to some callables, such as named tuples.
        return function


def _placement(config: Config, x: jax.Array) -> Placement:
    """Places the tokens so that the FSDP axes shard them, and the tensor axes do not."""
    here = Placement.for_tokens("MoE", config.group, x, config.token_spec, config.tensor_axes)
    if here.token_axes is None:
        return here
    first, *others = (
        tuple(a for a in axes if a not in config.tensor_axes) for axes in here.token_axes
    )
    missing = (a for a in config.fsdp_axes if a in here.free_axes and a not in here.shard_axes)
    return dataclasses.replace(here, token_axes=((*first, *missing), *others))


def _apply(
    config: Config, here: Placement, batch_axes: Axes, params: dict[str, Any], tokens: _Tokens
) -> tuple[jax.Array, Aux]:
    if here.token_axes is None:
        return _on_rank(config, batch_axes, params, tokens)
    leading, given = tokens.x.shape[:-1], Spec.of(tokens.x)
    if not any(n % here.count(axes) for n, axes in zip(leading, here.token_axes, strict=True)):
        y, aux = _on_mesh(config, here, batch_axes, params, tokens)
        return here.reshard(given, y), aux

    # The tokens do not divide among the shards, so they are flattened, and masked ones are added.
    flat, count = dataclasses.replace(here, token_axes=(here.shard_axes,)), math.prod(leading)
    padding = ((0, -count % flat.count(flat.shard_axes)), (0, 0))
    if tokens.mask is None:
        tokens = tokens._replace(mask=jnp.ones((*leading, 1), bool))

    def flatten(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(count, array.shape[-1]), padding)

    def restore(array: jax.Array) -> jax.Array:
        return array[:count].reshape(*leading, array.shape[-1])

    tokens = jax.tree.map(with_auto_axes(flatten, here.mesh, flat.tokens(1)), tokens)
    y, aux = _on_mesh(config, flat, batch_axes, params, tokens)
    ids = with_auto_axes(restore, here.mesh, Spec(given.axes[:-1]))(aux.expert_ids)
    y = with_auto_axes(restore, here.mesh, given)(y)
    return y, dataclasses.replace(aux, expert_ids=ids)


def _manual_batch_axes(
    config: Config, here: Placement, tokens: _Tokens, params: dict[str, Any]
) -> tuple[Axes, Axes]:
    """Returns the manual mesh axes that shard the batch, and those for which that is unknown."""
    excluded = extend.spmd_vmapped_axes().union(config.tensor_axes)
    axes = [a for a in here.mesh.manual_axes if a not in excluded]
    if here.check_vma:
        differing = frozenset().union(*map(varying_axes, jax.tree.leaves(tokens)))
        axes = [a for a in axes if a in differing]
    known = {*config.group.axes, *config.fsdp_axes, *checks.axis_names(config.batch_axis)}
    known.update(a for a in axes if here.mesh.shape[a] == 1)
    if config.batch_axis is None and here.check_vma:
        # Devices that share all the parameters hold one layer. Any others hold different layers.
        known.update(set(axes).difference(*map(varying_axes, params.values())))
    must_ask = config.batch_axis is None and not here.check_vma
    unknown = tuple(a for a in axes if a not in known) if must_ask else ()
    return tuple(a for a in axes if a in known), unknown


def _on_mesh(
    config: Config, here: Placement, batch_axes: Axes, params: dict[str, Any], tokens: _Tokens
) -> tuple[jax.Array, Aux]:
    sharded: Any = here.tokens(tokens.x.ndim - 1)
    whole: Any = Spec()
    return here.run(
        functools.partial(_on_rank, config, batch_axes + here.shard_axes),
        (params, tokens),
        in_specs=({name: variable.spec for name, variable in config.variables.items()}, sharded),
        out_specs=(sharded, Aux(whole, whole, whole, sharded)),
    )


def _on_rank(
    config: Config, batch_axes: Axes, params: dict[str, Any], tokens: _Tokens
) -> tuple[jax.Array, Aux]:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    tensor_axes, fsdp_axes = (
        tuple(a for a in axes if a in manual) for axes in (config.tensor_axes, config.fsdp_axes)
    )
    # JAX's operations cannot cast a parameter that is `reduced` along just some of these axes.
    differing = frozenset().union(*map(varying_axes, jax.tree.leaves(tokens)))
    params = {
        name: vary(value, differing & jax.typeof(value).manual_axis_type.reduced)
        for name, value in params.items()
    }
    if tokens.mask is not None:  # Masked tokens may hold NaN, which must reach no gradient.
        tokens = tokens._replace(x=jnp.where(tokens.mask, tokens.x, 0))
    with jax.named_scope("route"):
        weights, aux = _run_router(config, batch_axes, params, tokens)

    # Each tensor shard makes a partial sum. Adding them after the combine sends top_k times less.
    x = vary(tokens.x.astype(tokens.x.dtype if config.dtype is None else config.dtype), tensor_axes)

    def matrices(prefix: str) -> list[jax.Array]:
        """Returns the gate, up and down matrices, gathered over the FSDP axes."""
        parts = [params[f"{prefix}_{name}"].astype(x.dtype) for name in ("gate", "up", "down")]
        if not fsdp_axes:
            return parts
        return [
            lax.all_gather(part, fsdp_axes, axis=part.ndim - back, tiled=True)
            for part, back in zip(parts, (2, 2, 1), strict=True)
        ]

    y = _experts.routed(config, x, aux.expert_ids, weights, matrices("w"))
    if config.shared_intermediate:
        with jax.named_scope("shared_experts"):
            y += _experts.swiglu(jnp.matmul, x, *matrices("shared"))
    return (lax.psum(y, tensor_axes) if tensor_axes else y), aux


def _run_router(
    config: Config, batch_axes: Axes, params: dict[str, Any], tokens: _Tokens
) -> tuple[jax.Array, Aux]:
    wide = checks.wide_type(tokens.x.dtype)
    # A GPU's default precision rounds to TF32, which would change the chosen experts.
    logits = jnp.matmul(tokens.x.astype(wide), params["w_router"].astype(wide), precision="highest")
    given = {"bias": params.get("bias"), "expert_ids": tokens.expert_ids}
    choice = config.router(
        logits, config.top_k, **{k: v for k, v in given.items() if v is not None}
    )
    ids, mask = checks.saturate(choice.expert_ids), None
    weights = choice.weights if tokens.weights is None else tokens.weights
    if tokens.mask is not None:
        ids, mask = jnp.where(tokens.mask, ids, -1), tokens.mask[..., 0]
    over: dict[str, Any] = {"mask": mask, "axis_name": batch_axes}
    return weights, Aux(
        balance_loss=routers.balance_loss(choice, **over),
        z_loss=routers.z_loss(logits, **over),
        counts=routers.count_slots(choice.expert_ids, config.num_experts, **over),
        expert_ids=ids,
    )
