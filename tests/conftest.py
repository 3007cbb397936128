"""Sets up twelve virtual devices, strict promotion, and groups that close after each test."""

import contextlib
import os

import jax
import pytest
from xla_flags import quick_compilation

if os.environ.get("TEST_PLATFORM", "cpu") == "cpu":
    jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("XLA_FLAGS", quick_compilation())
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Subprocesses share the GPUs.
os.environ["JAX_UCCL_EP_TUNED"] = os.devnull  # Tests ignore the user's installed kernels.
jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
pytest.register_assert_rewrite("support", "properties", "ragged_cases")

from support import configure_shared_groups, make_group, make_mesh  # noqa: E402

import jax_uccl_ep as ep  # noqa: E402
from jax_uccl_ep._src.runtime import late_binding, shared_options  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that TEST_BACKEND changes, for `-m kernels`."""
    for item in items:
        on_xla = hasattr(item, "callspec") and item.callspec.params.get("backend") == "xla"
        own_backend = on_xla or item.get_closest_marker("one_backend")
        if "open_group" in item.fixturenames and not own_backend:
            item.add_marker("kernels")


@pytest.fixture
def open_group():
    """Makes groups, by default over the axis "expert" of a mesh with the given axis sizes."""
    with contextlib.ExitStack() as groups:

        def make(mesh=4, axis="expert", timeout=60, **options):
            mesh = make_mesh(expert=mesh) if isinstance(mesh, int) else mesh
            return groups.enter_context(make_group(mesh, axis, timeout=timeout, **options))

        yield make


@pytest.fixture
def shared_groups():
    """Gives shared groups the options under test, and closes those that the test connects."""

    def close():
        for group in list(late_binding.connected.values()):
            ep.shared_group(group.mesh, group.axes).close()

    close()
    configure_shared_groups()
    options = shared_options.configured
    yield
    close()
    ep.configure_shared_groups(**dict.fromkeys(shared_options.configured) | options)


@pytest.fixture(params=["auto", "xla"])
def backend(request):
    return request.param


@pytest.fixture
def group(open_group, backend):
    """Opens a group of four ranks. The test runs once on each backend."""
    return open_group(backend=backend)
