"""Defines `load_moe` and `save_moe`, which read and write a layer of a Hugging Face checkpoint."""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_uccl_ep import Group, routers
from jax_uccl_ep.extend import checks, first_proposal, group_for
from jax_uccl_ep.flax._checkpoints import families, hub, writer
from jax_uccl_ep.flax._checkpoints.store import CONFIG, Store
from jax_uccl_ep.flax._checkpoints.tensors import Tensors
from jax_uccl_ep.flax._config import AxisName, Config, Parameter
from jax_uccl_ep.flax._nnx import MoE

_LOAD_ATTEMPTS = 20  # A load starts again if a save replaces the files under it.


@jax.transfer_guard("allow")  # Copying to the devices is the purpose of the call.
def load_moe(
    path_or_name: str | os.PathLike[str],
    layer: int,
    *,
    group: Group | AxisName = None,
    dtype: Any = None,
    revision: str | None = None,
    **options: Any,
) -> MoE:
    """Loads one MoE layer of a Mixtral, Qwen3-MoE, OLMoE, DeepSeek-V3 or Granite checkpoint.

    The safetensors may be one file or many, with the experts fused or separate. FP8 with block
    scales is dequantised. Each process reads only the parts that its devices hold, and from the
    hub it downloads only the files that have them.

    Args:
      path_or_name: A folder with config.json, or else an "owner/name" on the Hugging Face hub.
      layer: The index of the decoder layer.
      group: The ranks that will hold the experts, as for `MoE`. Its mesh must not be abstract.
      dtype: The parameters' dtype: by default the stored one, or bfloat16 for FP8. A bias is
        float32. The experts compute in the input's dtype.
      revision: A branch, tag or commit on the hub. All processes read the commit that it named
        for the first of them.
      **options: More arguments for `MoE`, such as `tensor_axis`, `capacity` or `wire_dtype`.

    Returns:
      The NNX layer, with its parameters sharded over the mesh.

    Raises:
      FileNotFoundError: If a file is missing, or the hub has no such repository or revision.
      ConnectionError: If the hub fails to give a file that is not in the cache.
      ValueError: For an unknown architecture, a missing tensor, a wrong shape, or a tensor or key
        of config.json that the layer does not implement. It names which.
    """
    group = group_for("load_moe", group, options.pop("axis_name", None))
    if not isinstance(group.mesh, jax.sharding.Mesh):
        raise ValueError(f"load_moe: the mesh of {group} is abstract, so it has no devices to load")
    layer = checks.integer("load_moe: layer", layer, low=0)
    if "param_dtype" in options:
        raise TypeError("load_moe: give the parameters' type as dtype, not param_dtype")
    dtype = None if dtype is None else checks.float_type("load_moe: dtype", dtype)
    commit = None
    if hub.is_name(path_or_name) and not Path(path_or_name).exists():
        name = os.fspath(path_or_name)
        latest = hub.commit_of(name, CONFIG, revision)
        commit = first_proposal(group.mesh, f"commit/{name}/{revision}/{layer}", latest)

    for _ in range(_LOAD_ATTEMPTS):
        with contextlib.closing(Store(path_or_name, commit)) as store:
            try:
                moe, tensors = _prepare(store, layer, options | {"group": group})
            except OSError:  # A concurrent save may have removed a file that the old index names.
                if not store.was_saved_to():
                    raise
            if not store.was_saved_to():
                break
    else:
        raise TimeoutError(
            f"load_moe: {store.source} was saved to during each of {_LOAD_ATTEMPTS} tries"
        )

    places = tensors.places(moe._config)
    for name, variable in moe._config.variables.items():
        wanted = jnp.float32 if name == "bias" else dtype
        getattr(moe, name).set_value(_load(tensors, places[name], variable, group.mesh, wanted))
    _require_one_version(moe, store, layer)
    return moe


def _prepare(store: Store, layer: int, options: dict[str, Any]) -> tuple[MoE, Tensors]:
    """Makes the layer with no values, and maps the files that this process will read."""
    family, stored, tensors = _open(store, layer)
    moe = nnx.eval_shape(lambda: MoE(**stored | options, rngs=nnx.Rngs(0)))
    moe._architecture = family.model_type
    places = tensors.places(moe._config)
    for name in moe._config.variables:  # Each process checks all tensors, so all fail alike.
        for place in places[name]:
            store.require_tensor(place.name)
    tensors.refuse_unknown(stored, stored | options)
    for name, variable in moe._config.variables.items():
        tensors.map_files(_local(places[name], variable, moe.group.mesh))
    return moe, tensors


def _require_one_version(moe: MoE, store: Store, layer: int) -> None:
    """Compares the router, which every process reads, in case hosts have different files."""
    if not moe.group.mesh.is_multi_process:
        return
    router = np.asarray(moe.w_router[...].addressable_data(0))
    version = f"{store.commit}/{hashlib.sha256(router.tobytes()).hexdigest()}"
    # Other threads may load this layer of several checkpoints, in any order.
    which = "" if threading.current_thread() is threading.main_thread() else store.source
    if first_proposal(moe.group.mesh, f"version/{layer}/{which}", version) != version:
        raise ValueError(
            f"load_moe: layer {layer} of {store.source}, which process {jax.process_index()} read, "
            f"is not the one that another process read: all must load the same checkpoint"
        )


def _open(store: Store, layer: int) -> tuple[families.Family, dict[str, Any], Tensors]:
    where = f"{store.source}/{CONFIG}"
    family = families.family_of(where, store.config)
    options, block = family.options(where, store.config), families.block_size(where, store.config)
    return family, options, Tensors(store, family, layer, block)


def _local(places: list[Any], variable: Parameter, mesh: jax.sharding.Mesh) -> list[Any]:
    """Returns the places of which this process's devices hold a part."""
    if len(variable.shape) < 3:
        return places
    parts = variable.sharding(mesh).addressable_devices_indices_map(variable.shape).values()
    return [place for index in parts if index for place in places[index[0]]]


def _load(
    tensors: Tensors, places: list[Any], variable: Parameter, mesh: jax.sharding.Mesh, dtype: Any
) -> jax.Array:
    def spans(index: Any) -> tuple[range, ...]:
        return tuple(range(n)[cut] for n, cut in zip(variable.shape, index, strict=True))

    @functools.cache  # Replicas share one read.
    def read(spans: tuple[range, ...]) -> np.ndarray:
        index, here = spans[-2:], [places[e] for e in spans[0]] if len(spans) == 3 else places
        part = np.empty((len(here), *map(len, index)), dtype)
        for i, place in enumerate(here):
            part[i] = tensors.read(place, index)
        return part.reshape(*map(len, spans))

    sharding = variable.sharding(mesh)
    if dtype is None:
        dtype = tensors.dtype(_local(places, variable, mesh))
    return jax.make_array_from_callback(variable.shape, sharding, lambda index: read(spans(index)))


@jax.transfer_guard("allow")
def save_moe(
    moe: MoE, path: str | os.PathLike[str], layer: int, *, architecture: str | None = None
) -> None:
    """Writes a layer into the Hugging Face checkpoint in a folder, or starts one there.

    An existing checkpoint keeps its other tensors, its names and its FP8 format, so `transformers`
    loads the whole model with this layer in it. A new one has only the layers that you save. What
    was not in FP8 is written in the layer's own type.

    A save is atomic: if it is killed, the folder loads as it was before or as it would be after.
    Saves to one folder run one by one. Each file keeps its permissions and its metadata.

    Every process of the group's mesh must call it. The first one gathers the layer and writes it.

    Args:
      moe: The NNX layer to save.
      path: The checkpoint's folder.
      layer: The index of the decoder layer.
      architecture: For a new checkpoint: "mixtral", "qwen3_moe", "olmoe", "deepseek_v3" or
        "granitemoe". By default the one that `load_moe` found.
    """
    if not isinstance(moe, MoE):
        raise TypeError(f"save_moe: moe must be an NNX MoE, got {type(moe).__name__}")
    layer, config = checks.integer("save_moe: layer", layer, low=0), moe._config
    mesh = config.group.mesh
    if not isinstance(mesh, jax.sharding.Mesh):  # The layer was made while tracing.
        mesh = moe.w_up[...].sharding.mesh
    first = mesh.devices.flat[0].process_index
    gather = jax.jit(lambda a: a, out_shardings=jax.NamedSharding(mesh, jax.P()))
    values = {name: getattr(moe, name)[...] for name in config.variables}
    for name, variable in config.variables.items():
        if values[name].shape != variable.shape:
            raise ValueError(
                f"save_moe: {name} must have shape {list(variable.shape)}, got "
                f"{list(values[name].shape)}: save stacked layers one at a time"
            )

    def broadcast_from_first(flag: bool) -> bool:
        if not mesh.is_multi_process:
            return flag
        each = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        flags = jax.make_array_from_callback((mesh.size,), each, lambda _: np.array([flag]))
        return bool(np.asarray(gather(flags))[0])

    def whole(value: Any) -> Any:
        is_here = getattr(value, "is_fully_addressable", True)
        return value if is_here else gather(value).block_until_ready()

    # Gloo allows 30 s for all to join its first collective, so that runs before the slow writing.
    written = broadcast_from_first(False)
    gathered = ((name, whole(value)) for name, value in values.items())
    try:
        if jax.process_index() == first:
            arrays = {name: np.asarray(value) for name, value in gathered}
            _write(writer.writable_path(path), layer, moe, arrays, architecture)
            written = True
    finally:  # Every process joins every gather, waits for the files, and learns of a failure.
        for _ in gathered:
            pass
        written = broadcast_from_first(written)
    if not written:
        raise RuntimeError(f"save_moe: process {first} could not write {path}, and says why")


def _write(
    path: Path, layer: int, moe: MoE, values: dict[str, np.ndarray], architecture: str | None
) -> None:
    config = moe._config

    def new_config() -> dict[str, Any]:
        named = {"model_type": architecture or moe._architecture}
        family = families.family_of("save_moe: for a new checkpoint", named)
        described = family.config(config)
        _require_same(config, family, family.options(CONFIG, described), path)
        return described

    if not path.exists():
        new_config()  # A save that is refused makes no folder.
    with writer.locked(path) as folder:
        if folder.is_new:
            folder.config = new_config()
        family, stored, tensors = _open(folder, layer)
        if architecture not in (None, family.model_type):
            raise ValueError(f"save_moe: {path} is {family.model_type}, not {architecture}")
        _require_same(config, family, stored, path)
        tensors.refuse_unknown(stored)
        folder.write(tensors.pack(config, values), f"model-moe-{layer:05}.safetensors")


def _require_same(
    config: Config, family: families.Family, stored: dict[str, Any], path: Path
) -> None:
    for name, theirs in stored.items():
        if _canonical(ours := getattr(config, name)) != _canonical(theirs):
            raise ValueError(
                f"save_moe: this layer has {name}={ours}, but as {family.model_type} in {path} it "
                f"would have {theirs}"
            )


def _canonical(option: Any) -> Any:
    return routers.Softmax(renormalise=True) if option == routers.TopKSoftmax() else option
