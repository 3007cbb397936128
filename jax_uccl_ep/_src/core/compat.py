"""Holds what differs between versions of JAX, and every use of its private modules."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import core, distributed, xla_bridge
from jax._src import mesh as meshes
from jax._src.export import _export
from jax._src.interpreters import pxla
from jax._src.lib import _jax

# An older XLA:CPU converts a whole bfloat16 array to float32 to slice or update a part of it.
WIDENS_BFLOAT16_TO_SLICE = jax.__version_info__ < (0, 11, 2)
HAS_PALLAS_TRITON = jax.__version_info__ < (0, 12, 2)


@contextlib.contextmanager
def allowing_pallas_triton() -> Iterator[None]:
    """Hides the warning that the backend is deprecated, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


def pallas_knows_the_gpu() -> bool:
    """Newer versions of Pallas need the kind of GPU, from the mesh or else the default device."""
    triton = importlib.import_module("jax.experimental.pallas.triton")
    try:
        getattr(triton, "get_gpu_info", lambda: None)()
    except ValueError:
        return False
    return True


def allow_export(target: str) -> None:
    """Lets `jax.export` keep a custom call. JAX's only public way is an option for each export."""
    _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(target)


def is_tracing() -> bool:
    return not core.trace_state_clean()


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Hides the enclosing transforms, under which an eager operation may launch its program."""
    axis_env = core.trace_ctx.axis_env
    core.trace_ctx.set_axis_env(core.top_axis_env)
    try:
        with core.eval_context():
            yield
    finally:
        core.trace_ctx.set_axis_env(axis_env)


def entered_mesh() -> jax.sharding.Mesh:
    """Returns the mesh of the enclosing `with mesh:`, or an empty one."""
    return meshes.thread_resources.env.physical_mesh


class BeforeLaunch:
    """A step that an executable runs before its first launch. It may be run again."""

    def __call__(self) -> None:
        raise NotImplementedError


def intercept_compilation(prepare: Callable[[Any, tuple[Any, ...]], tuple[Any, list[Any]]]) -> None:
    """Has `prepare(module, devices)` give the module to compile, and its `BeforeLaunch` steps.

    JAX has no public way to learn a program's devices inside `shard_map`, or to act before a
    launch. The steps travel in the list of objects that an executable keeps alive. Once a function
    has been launched, later launches bypass Python, and so cost no more than before.
    """
    from_hlo, launch = pxla.UnloadedMeshExecutable.from_hlo, pxla.ExecuteReplicated.__call__

    def prepared_from_hlo(name: str, hlo: Any, *args: Any, **kwargs: Any) -> Any:
        if devices := tuple(kwargs.get("device_list") or ()):
            hlo, steps = prepare(hlo, devices)
            kwargs["keepalive"] = [*kwargs["keepalive"], *steps]
        return from_hlo(name, hlo, *args, **kwargs)

    def prepared_launch(self: Any, *args: Any) -> Any:
        for kept in self.keepalive:
            if isinstance(kept, BeforeLaunch):
                kept()
        return launch(self, *args)

    setattr(pxla.UnloadedMeshExecutable, "from_hlo", staticmethod(prepared_from_hlo))  # noqa: B010
    setattr(pxla.ExecuteReplicated, "__call__", prepared_launch)  # noqa: B010


def forget_fast_launches() -> None:
    """Sends each jitted function's next launch through Python. Nothing is compiled again."""
    _jax.PjitFunctionCache.clear_all()


def spmd_vmapped_axes() -> frozenset[str]:
    """Returns the mesh axes that an enclosing `vmap` names in its `spmd_axis_name`."""
    return frozenset(map(str, core.get_axis_env().spmd_axis_names))


def explicitly_vmapped_axes() -> frozenset[str]:
    """Returns the Explicit mesh axes that shard the batch of an enclosing `vmap`."""
    return frozenset(map(str, core.get_axis_env().explicit_mesh_axis_names))


def make_cpu_client_within(context: Callable[[], Any]) -> bool:
    """Makes JAX create its CPU client inside `context()`. Returns False if that is too late."""
    registration = xla_bridge._backend_factories["cpu"]
    make = registration.factory

    def factory() -> Any:
        with context():
            return make()

    registration.factory = factory
    return "cpu" not in xla_bridge._backends


def key_value_store() -> Any:
    """Returns the client of `jax.distributed`'s coordinator, or None if it is not initialised."""
    return distributed.global_state.client


def coordinator_address() -> str | None:
    return distributed.global_state.coordinator_address


def exit_waits_for_all() -> bool:
    """Returns whether `jax.distributed` makes this process wait for the others when it exits."""
    return key_value_store() is not None and not jax.config.values["jax_enable_recoverability"]


def start_coordinator(address: str, processes: int) -> Any:
    """Starts a `jax.distributed` coordinator that keeps running when a process fails."""
    return _jax.get_distributed_runtime_service(address, processes, recoverable=True)
