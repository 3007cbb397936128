"""`load_moe` and `save_moe`: a layer from and to a Hugging Face checkpoint."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_uccl_ep import _checks, routers
from jax_uccl_ep._group import Group, require_open
from jax_uccl_ep.flax import _families
from jax_uccl_ep.flax._config import Config, Parameter
from jax_uccl_ep.flax._nnx import MoE
from jax_uccl_ep.flax._store import CONFIG, Folder, Store
from jax_uccl_ep.flax._tensors import Tensors


def load_moe(
    path_or_name: str | os.PathLike[str],
    layer: int,
    *,
    group: Group,
    dtype: Any = None,
    revision: str | None = None,
    **options: Any,
) -> MoE:
    """Builds one MoE layer of a Mixtral, Qwen3-MoE, OLMoE, DeepSeek-V3 or Granite checkpoint.

    The safetensors may be one file or many, with the experts fused or apart, and in FP8 with block
    scales, which is dequantised. Each process reads only the parts that its devices hold, and from
    the hub it downloads only the files that have them.

    Args:
      path_or_name: A folder with config.json, or else an "owner/name" on the Hugging Face hub.
      layer: The index of the decoder layer.
      group: The ranks that will hold the experts.
      dtype: Of the parameters. By default as stored, or bfloat16 for FP8. A bias is float32. The
        experts compute in the input's type.
      revision: A branch, tag or commit on the hub.
      **options: More arguments for `MoE`, such as `tensor_axis`, `capacity` or `wire_dtype`.

    Raises:
      FileNotFoundError: If a file is missing, or the hub does not give it.
      ValueError: For an unknown architecture, a missing tensor or a wrong shape. It names which.
    """
    require_open("load_moe", group)
    layer = _checks.integer("load_moe: layer", layer, low=0)
    if "param_dtype" in options:
        raise TypeError("load_moe: give the parameters' type as dtype, not param_dtype")
    dtype = None if dtype is None else _checks.float_type("load_moe: dtype", dtype)
    store = Store(path_or_name, revision)
    family, stored, tensors = _open(store, layer)
    options = stored | options | {"group": group}
    moe = nnx.eval_shape(lambda: MoE(**options, rngs=nnx.Rngs(0)))
    places = tensors.places(moe._config)
    for name in moe._config.variables:  # Other processes' too, so that all fail alike.
        for place in places[name]:
            store.require_tensor(place.name)
    for name, variable in moe._config.variables.items():
        wanted = jnp.float32 if name == "bias" else dtype
        getattr(moe, name).set_value(_load(tensors, places[name], variable, group.mesh, wanted))
    moe._architecture = family.model_type
    return moe


def _open(store: Store, layer: int) -> tuple[_families.Family, dict[str, Any], Tensors]:
    where = f"{store.source}/{CONFIG}"
    family = _families.family_of(where, store.config)
    options, block = family.options(where, store.config), _families.block_size(where, store.config)
    return family, options, Tensors(store, family, layer, block)


def _load(
    tensors: Tensors, places: list[Any], variable: Parameter, mesh: jax.sharding.Mesh, dtype: Any
) -> jax.Array:
    def spans(index: Any) -> tuple[range, ...]:
        return tuple(range(n)[cut] for n, cut in zip(variable.shape, index, strict=True))

    def chosen(spans: tuple[range, ...]) -> list[Any]:
        return [places[expert] for expert in spans[0]] if len(spans) == 3 else places

    @functools.cache  # Replicas share one read.
    def read(spans: tuple[range, ...]) -> np.ndarray:
        index, here = spans[-2:], chosen(spans)
        part = np.empty((len(here), *map(len, index)), dtype)
        for i, place in enumerate(here):
            part[i] = tensors.read(place, index)
        return part.reshape(*map(len, spans))

    sharding = variable.sharding(mesh)
    if dtype is None:
        parts = sharding.addressable_devices_indices_map(variable.shape).values()
        dtype = tensors.dtype([place for index in parts for place in chosen(spans(index))])
    return jax.make_array_from_callback(variable.shape, sharding, lambda index: read(spans(index)))


def save_moe(
    moe: MoE, path: str | os.PathLike[str], layer: int, *, architecture: str | None = None
) -> None:
    """Writes a layer into the Hugging Face checkpoint in a folder, or starts one there.

    An existing checkpoint keeps its other tensors, its names and its FP8 format, so `transformers`
    loads the whole model with this layer in it. A new one has only the layers that you save. What
    was not in FP8 is written in the layer's own type.

    Every process of the group's mesh must call it. The first one gathers the layer and writes it.

    Args:
      moe: The layer.
      path: The folder.
      layer: The index of the decoder layer.
      architecture: For a new checkpoint: "mixtral", "qwen3_moe", "olmoe", "deepseek_v3" or
        "granitemoe". By default the one that `load_moe` found.
    """
    if not isinstance(moe, MoE):
        raise TypeError(f"save_moe: moe must be an NNX MoE, got {type(moe).__name__}")
    layer, config = _checks.integer("save_moe: layer", layer, low=0), moe._config
    mesh = config.group.mesh
    writer = mesh.devices.flat[0].process_index
    gather = jax.jit(lambda a: a, out_shardings=jax.NamedSharding(mesh, jax.P()))
    values = {name: getattr(moe, name)[...] for name in config.variables}
    for name, variable in config.variables.items():
        if values[name].shape != variable.shape:
            raise ValueError(
                f"save_moe: {name} must have shape {list(variable.shape)}, got "
                f"{list(values[name].shape)}: save stacked layers one at a time"
            )

    def as_the_writer_says(flag: bool) -> bool:
        if not mesh.is_multi_process:
            return flag
        each = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        flags = jax.make_array_from_callback((mesh.size,), each, lambda _: np.array([flag]))
        return bool(np.asarray(gather(flags))[0])

    def whole(value: Any) -> Any:
        is_here = getattr(value, "is_fully_addressable", True)
        return value if is_here else gather(value).block_until_ready()

    # Gloo gives its first use 30 s, which the others must not spend waiting for the files.
    written = as_the_writer_says(False)
    gathered = ((name, whole(value)) for name, value in values.items())
    try:
        if jax.process_index() == writer:
            arrays = {name: np.asarray(value) for name, value in gathered}
            _write(Folder(path), layer, config, arrays, architecture, moe._architecture)
            written = True
    finally:  # All take part in every gather, wait for the files, and learn of a failure.
        for _ in gathered:
            pass
        written = as_the_writer_says(written)
    if not written:
        raise RuntimeError(f"save_moe: process {writer} could not write {path}, and says why")


def _write(
    folder: Folder,
    layer: int,
    config: Config,
    values: dict[str, np.ndarray],
    architecture: str | None,
    origin: str | None,
) -> None:
    if folder.is_new:
        folder.config = _families.family_of(
            "save_moe: for a new checkpoint", {"model_type": architecture or origin}
        ).config(config)
    family, stored, tensors = _open(folder, layer)
    if architecture not in (None, family.model_type):
        raise ValueError(f"save_moe: {folder.source} is {family.model_type}, not {architecture}")
    for name, theirs in stored.items():
        if _meaning(ours := getattr(config, name)) != _meaning(theirs):
            raise ValueError(
                f"save_moe: this layer has {name}={ours}, but as {family.model_type} in "
                f"{folder.source} it would have {theirs}"
            )
    folder.write(tensors.pack(config, values), f"model-moe-{layer:05}.safetensors")


def _meaning(option: Any) -> Any:
    return routers.Softmax(renormalise=True) if option == routers.TopKSoftmax() else option
