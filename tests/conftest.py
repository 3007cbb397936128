"""Twelve virtual devices, strict promotion, and groups that close after each test."""

import contextlib

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
pytest.register_assert_rewrite("support", "properties")

from support import make_mesh  # noqa: E402

import jax_uccl_ep as ep  # noqa: E402


@pytest.fixture
def open_group():
    """Makes groups, by default over the axis "expert" of a mesh with the given axis sizes."""
    with contextlib.ExitStack() as groups:

        def make(mesh=4, axis="expert", timeout=60, **options):
            mesh = make_mesh(expert=mesh) if isinstance(mesh, int) else mesh
            return groups.enter_context(ep.Group(mesh, axis, timeout=timeout, **options))

        yield make


@pytest.fixture(params=["auto", "xla"])
def backend(request):
    return request.param


@pytest.fixture
def group(open_group, backend):
    """Four ranks, on each backend in turn."""
    return open_group(backend=backend)
