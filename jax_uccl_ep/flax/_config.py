"""Holds a layer's options and derives its parameters from them, for both NNX and Linen."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_uccl_ep import Group, routers, shared_group
from jax_uccl_ep.extend import Capacity, DispatchOptions, Spec, checks, group_for, mesh_axes

Router = Callable[..., routers.Choice]
GroupedMatmul = Callable[[Any, jax.Array, jax.Array], jax.Array]
Axes = tuple[str, ...]
AxisName = str | tuple[str, ...] | None

DEFAULT_ROUTER = routers.Softmax()
DEFAULT_INIT = jax.nn.initializers.lecun_normal()


@dataclasses.dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    spec: Spec

    def sharding(self, mesh: jax.sharding.Mesh) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, self.spec.partition(mesh.axis_names))

    @property
    def names(self) -> tuple[Any, ...]:
        """The sharding in the form of Flax's metadata."""
        return tuple(axes[0] if len(axes) == 1 else axes or None for axes in self.spec.axes)


@dataclasses.dataclass(frozen=True)
class Config:
    """The arguments of `MoE`, which describes them."""

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    group: Group
    router: Router
    shared_intermediate: int
    tensor_axis: AxisName
    fsdp_axis: AxisName
    batch_axis: AxisName
    grouped_matmul: GroupedMatmul
    capacity: Capacity | None
    align: int
    mode: Any
    wire_dtype: Any
    token_spec: jax.sharding.PartitionSpec | None
    dtype: Any
    param_dtype: Any

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> "Config":
        """Picks the options from `values`, and resolves the group and any logical axis names."""
        options = {field.name: values[field.name] for field in dataclasses.fields(cls)}
        group = group_for("MoE", values["group"], values["axis_name"])
        if group is not values["group"] and not jax.sharding.get_abstract_mesh().empty:
            # A layer is then the same pytree whether or not it was made while tracing.
            group = shared_group(group.mesh.abstract_mesh, group.axes)
        options["group"] = group

        def resolved(names: Any, taken: Axes = ()) -> Any:
            axes = mesh_axes(group.mesh, names, taken)
            return names if axes == checks.axis_names(names) else axes

        tensor = options["tensor_axis"] = resolved(values["tensor_axis"], group.axes)
        tensor_axes = checks.axis_names(tensor)
        options["fsdp_axis"] = resolved(values["fsdp_axis"], group.axes + tensor_axes)
        options["batch_axis"] = resolved(values["batch_axis"], tensor_axes)
        if isinstance(spec := values["token_spec"], jax.P):
            entries: list[Any] = []
            for names in spec.partitions:
                entries.append(resolved(names, sum(map(checks.axis_names, entries), ())) or None)
            options["token_spec"] = spec.update(partitions=entries)
        return cls(**options)

    def __post_init__(self) -> None:
        capacity = "worst_case" if self.capacity is None else self.capacity
        DispatchOptions.among(vars(self), capacity=capacity).checked("MoE")
        checks.integer("MoE: hidden", self.hidden)
        checks.integer("MoE: intermediate", self.intermediate)
        checks.integer("MoE: shared_intermediate", self.shared_intermediate, low=0)
        checks.integer("MoE: top_k", self.top_k, high=self.num_experts)
        if self.dtype is not None:
            checks.float_type("MoE: dtype", self.dtype)
        checks.float_type("MoE: param_dtype", self.param_dtype)
        if not callable(self.grouped_matmul):
            raise TypeError(f"MoE: grouped_matmul must be callable, got {self.grouped_matmul!r}")
        if not callable(self.router) or isinstance(self.router, type):
            raise TypeError(
                f"MoE: router must be a function such as ep.routers.Softmax(), got {self.router!r}"
            )
        self._check_sharding()

    def _check_sharding(self) -> None:
        mesh, inner = self.group.mesh, self.tensor_axes + self.fsdp_axes
        others = [a for a in mesh.axis_names if a not in self.group.axes]
        if len(set(inner)) < len(inner) or not set(inner) <= set(others):
            raise ValueError(
                f"MoE: tensor_axis and fsdp_axis must name distinct mesh axes among {others}, got "
                f"{self.tensor_axis!r} and {self.fsdp_axis!r}"
            )
        allowed = [a for a in mesh.axis_names if a not in self.tensor_axes]
        if not all(a in allowed for a in checks.axis_names(self.batch_axis)):
            raise ValueError(
                f"MoE: batch_axis must name mesh axes among {allowed}, got {self.batch_axis!r}"
            )
        sharded = {"hidden": self.fsdp_axes, "intermediate": self.tensor_axes}
        for name, axes in (sharded | {"shared_intermediate": self.tensor_axes}).items():
            shards = math.prod(mesh.shape[a] for a in axes)
            if getattr(self, name) % shards:
                raise ValueError(
                    f"MoE: {name} must divide into {shards} shards over {axes}, "
                    f"got {getattr(self, name)}"
                )

    @property
    def tensor_axes(self) -> Axes:
        return checks.axis_names(self.tensor_axis)

    @property
    def fsdp_axes(self) -> Axes:
        return checks.axis_names(self.fsdp_axis)

    @property
    def has_bias(self) -> bool:
        return isinstance(self.router, routers.Sigmoid)

    @property
    def bias(self) -> Parameter:
        return Parameter((self.num_experts,), Spec(((),)))

    @property
    def parameters(self) -> dict[str, Parameter]:
        def parameter(*axes: tuple[int, Axes]) -> Parameter:
            shape, names = zip(*axes, strict=True)
            return Parameter(shape, Spec(names))

        def swiglu(prefix: str, width: int, *leading: tuple[int, Axes]) -> dict[str, Parameter]:
            hidden, inner = (self.hidden, self.fsdp_axes), (width, self.tensor_axes)
            return {
                f"{prefix}_gate": parameter(*leading, hidden, inner),
                f"{prefix}_up": parameter(*leading, hidden, inner),
                f"{prefix}_down": parameter(*leading, inner, hidden),
            }

        return {
            "w_router": parameter((self.hidden, ()), (self.num_experts, ())),
            **swiglu("w", self.intermediate, (self.num_experts, self.group.axes)),
            **(swiglu("shared", self.shared_intermediate) if self.shared_intermediate else {}),
        }

    @property
    def variables(self) -> dict[str, Parameter]:
        """The parameters, and the bias if there is one."""
        return self.parameters | ({"bias": self.bias} if self.has_bias else {})

    def draw(self, parameter: Parameter, init: Any, key: jax.Array) -> jax.Array:
        """Initialises a parameter, each device its own part, to values that no mesh changes."""
        return _initialiser(parameter, self.group.mesh, init, self.param_dtype)(key)

    def zero_bias(self) -> jax.Array:
        mesh = self.group.mesh  # An abstract mesh is the context's, on which JAX replicates arrays.
        sharding = self.bias.sharding(mesh) if isinstance(mesh, jax.sharding.Mesh) else None
        return jnp.zeros(self.bias.shape, jnp.float32, device=sharding)


def require_bias(router: Router) -> None:
    if not isinstance(router, routers.Sigmoid):
        raise ValueError(
            f"MoE.update_bias: only a Sigmoid router has a bias, and this is {router!r}"
        )


def with_auto_axes(function: Callable[..., Any], mesh: Any, spec: Spec) -> Callable[..., Any]:
    """Lets XLA shard the inside of `function` even over Explicit axes. Its result gets `spec`."""
    if not mesh.explicit_axes:
        return function
    sharding = jax.NamedSharding(mesh, spec.partition(mesh.explicit_axes))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)


@functools.lru_cache(maxsize=32)
def _initialiser(parameter: Parameter, mesh: jax.sharding.Mesh, init: Any, dtype: Any) -> Any:
    draw = functools.partial(_draw, init, parameter.shape, dtype)
    sharding = parameter.sharding(mesh)
    # Given only the spec, JAX puts the result on the devices of the context's mesh.
    where = sharding if isinstance(mesh, jax.sharding.Mesh) else sharding.spec
    return jax.jit(with_auto_axes(draw, mesh, parameter.spec), out_shardings=where)


def _draw(init: Any, shape: tuple[int, ...], dtype: Any, key: jax.Array) -> jax.Array:
    if len(shape) <= 2:
        return init(key, shape, jnp.float32).astype(dtype)
    return jax.vmap(functools.partial(_draw, init, shape[1:], dtype))(
        jax.random.split(key, shape[0])
    )
