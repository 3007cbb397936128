"""Compares `moe_mlp` before and after the override and the adapter, with skew and with padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.ad_checkpoint import saved_residuals
from levanter.grug.grug_moe import MOE_REMAT_SAVE_NAMES, moe_mlp  # By name, before `install`.
from numpy.testing import assert_allclose

import jax_uccl_ep as ep
from jax_uccl_ep.adapters import levanter as adapter

# With an odd number of experts on a rank, Levanter's ring and ragged blocks drop the same tokens.
RANKS, EXPERTS, TOKENS, TOP_K, WIDTH, INNER = 4, 12, 32, 2, 8, 6
ROWS = jax.P("expert")

random = np.random.default_rng(0)
VALID = random.random(TOKENS) > 0.2
IDS = np.stack([random.integers(0, 3, TOKENS), random.integers(3, EXPERTS, TOKENS)], axis=1)
SHAPES = (TOKENS, WIDTH), (TOKENS, TOP_K), (EXPERTS, WIDTH, 2 * INNER), (EXPERTS, INNER, WIDTH)
FLOATS = [random.normal(0, 0.5, shape).astype(np.float32) for shape in SHAPES]


def block(x, weights, gate_up, down, **options):
    options = {"activation": jax.nn.gelu, "capacity_factor": 1.0, **options}
    return moe_mlp(
        x,
        jnp.asarray(IDS),
        weights,
        gate_up,
        down,
        token_valid=jnp.asarray(VALID),
        report_capacity_overflow=True,
        **options,
    )


def run(floats=FLOATS, **options):
    """Returns the result with its gradients, and the counts."""

    def loss(floats):
        y, counts = block(*floats, **options)
        return jnp.sin(y).sum(), (y, counts)

    gradients, (y, counts) = jax.jit(jax.grad(loss, has_aux=True))(jax.device_put(floats, ROWS))
    return [y, *gradients], counts


def types(dtype, **options):
    floats = [jax.device_put(array.astype(dtype), ROWS) for array in FLOATS]
    return jax.make_jaxpr(functools.partial(block, **options))(*floats).out_avals


def saved_widths():
    """Returns the width of each array of rows that Levanter's remat policy keeps."""
    policy = jax.checkpoint_policies.save_only_these_names(*MOE_REMAT_SAVE_NAMES)
    layer = jax.checkpoint(lambda *floats: block(*floats)[0], policy=policy)
    saved = saved_residuals(layer, *jax.device_put(FLOATS, ROWS))
    kept = [aval for aval, source in saved if "argument" not in source]
    return sorted(aval.shape[1] for aval in kept if aval.ndim == 2 and aval.dtype == "float32")


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.sharding.is_equivalent_to(wanted.sharding, wanted.ndim)
        assert_allclose(result, wanted, rtol=0, atol=1e-5, equal_nan=False)


def calls():
    with ep.shared_group(mesh, "expert") as group:
        group.check()
        return group.stats()["calls"]


jax.config.update("jax_num_cpu_devices", RANKS)
mesh = jax.make_mesh((RANKS,), ("expert",))
jax.set_mesh(mesh)

whole, no_drops = run(capacity_factor=float(RANKS))
clipped, drops = run()
assert no_drops.dropped == 0 < drops.dropped
narrow_types = types(jnp.bfloat16)
assert saved_widths() == [WIDTH, WIDTH, 2 * INNER]

# The override leaves Levanter to drop what it would.
ep.override_ragged_all_to_all()
results, counts = run(implementation="ragged_all_to_all")
assert_same(results, clipped)
assert counts.dropped == drops.dropped
assert calls() > 0

# The adapter drops nothing, though rank 0 needs a second round, and it reads no padding.
adapter.install()
padded = [np.where(VALID[:, None], array, np.nan) for array in FLOATS[:2]]
results, counts = run([*padded, *FLOATS[2:]], implementation="ragged_all_to_all")
assert_same(results, whole)
assert (counts.dropped, counts.padding_skipped) == (0, TOP_K * np.sum(~VALID))
assert calls() > 4 * RANKS
assert saved_widths() == [WIDTH, WIDTH, 2 * INNER]

for name in (None, "ring", "ring_gather_combine", "ragged_all_to_all"):
    assert types(jnp.bfloat16, implementation=name) == narrow_types
for name in ("ring_filtered", "fixed_all_to_all", "fixed_pooled_wave_all_to_all", "deepep"):
    with pytest.raises(NotImplementedError, match=f"does not cover implementation='{name}'"):
        types(jnp.float32, implementation=name, pooled_transport_capacity_factor=1.0)

adapter.install(capacity="worst_case", wire_dtype=jnp.float8_e4m3fn)
y, _ = jax.jit(block)(*jax.device_put(FLOATS, ROWS))
assert 1e-4 < np.linalg.norm(y - whole[0]) / np.linalg.norm(whole[0]) < 0.1
print("done")
