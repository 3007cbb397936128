"""Compares MaxText's MoE block under the adapter with its dense path, for each named case.

The output, the balance loss, the bias update and every gradient must agree. All the parameters are
random, biases included, and a skewed router makes `moe` take several rounds.
"""

import contextlib
import io
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.ad_checkpoint import print_saved_residuals
from support import ROOT

import jax_uccl_ep as ep
from jax_uccl_ep.adapters import maxtext as adapter

sys.path.append(str(ROOT / "examples"))
import maxtext_train  # isort: skip

from maxtext.layers import initializers, moe  # isort: skip
from maxtext.utils import maxtext_utils, model_creation_utils  # isort: skip

TENSOR, FSDP = {"ici_tensor_parallelism": 2}, {"ici_fsdp_parallelism": 2}
BALANCE = {"load_balance_loss_weight": 0.1}
DEEPSEEK = {
    "model_name": "deepseek3-tiny",
    "override_model_config": True,
    "decoder_block": "deepseek",
    "base_num_decoder_layers": 4,
    "n_routing_groups": 4,
    "topk_routing_group": 2,
    "routed_bias_update_rate": 0.01,
    "moe_use_megatron_seq_aux_loss": True,
}
GPT_OSS = {
    "decoder_block": "gpt_oss",
    "mlp_bias": True,
    "routed_bias": True,
    "mlp_activations": "[sigmoid,linear]",
    "mlp_activations_limit": 1.0,
}
# Each case has options for MaxText, and a few that `compare` takes itself. Those under "sparse" are
# not for the dense path, which cannot run with them.
CASES = {
    "deepseek": DEEPSEEK | BALANCE | FSDP | {"masked": True},
    "gpt_oss": GPT_OSS | BALANCE | TENSOR,
    "mixtral": BALANCE | FSDP | {"decoder_block": "mixtral", "sparse": {"shard_mode": "explicit"}},
    "bfloat16": FSDP | {"dtype": "bfloat16", "float32_gate_logits": True, "tolerance": 0.03},
    "accumulation": DEEPSEEK | {"gradient_accumulation_steps": 2},
    "context": BALANCE | {"ici_context_parallelism": 2},
    "forced": {"forced": True},
    "fused": {"prefuse_moe_weights": True, "sparse": {"moe_unsliced_prefused_wi": True}},
    "gemma4": {"decoder_block": "gemma4", "norm_topk_prob": True},
    "llama4": {"decoder_block": "llama4", "num_experts_per_tok": 1},
    "no_expert_axis": {"ici_fsdp_parallelism": 4},
    "one_sequence": TENSOR | {"batch": 1},
    "tensor_as_experts": TENSOR
    | {"sparse": {"custom_mesh_and_rule": "tp-as-ep"}, "axes": ("expert", "tensor")},
    "tensor_sequence": {"ici_tensor_sequence_parallelism": 2},
}


@contextlib.contextmanager
def block(options):
    """Yields a `RoutedMoE` with parameters that depend only on their shapes."""
    with tempfile.TemporaryDirectory() as folder:
        config = maxtext_train.configure(folder, options)
    mesh, random = maxtext_utils.get_mesh_from_config(config), np.random.default_rng(0)

    def make():
        return moe.RoutedMoE(
            config,
            config.num_experts,
            config.num_experts_per_tok,
            mesh,
            initializers.nd_dense_init(1.0, "fan_in", "truncated_normal"),
            ("embed", None),
            nnx.Rngs(0),
            intermediate_dim=config.moe_mlp_dim,
            dtype=config.dtype,
        )

    def fill(array):
        return random.normal(0, 0.2, array.shape).astype(array.dtype)

    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        graph, _, parameters = nnx.split(nnx.eval_shape(make), nnx.RngState, ...)
        rngs = nnx.state(nnx.Dict(rngs=nnx.Rngs(0)))

        def apply(parameters, *arguments, **options):
            return nnx.merge(graph, rngs, parameters, copy=True)(*arguments, **options)

        yield mesh, apply, jax.tree.map(fill, parameters)


def compare(
    masked=False, forced=False, batch=4, tolerance=1e-5, axes="expert", sparse=(), **options
):
    random, inputs = np.random.default_rng(1), {}
    x, target = random.normal(size=(2, batch, 16, 64)).astype(np.float32)
    x += 1  # What all the tokens have in common skews the routing.
    if masked:
        inputs["token_mask"] = random.random((batch, 16)) < 0.7
    if forced:  # MaxText takes any id that is out of range for an unused slot.
        inputs["forced_routed_experts"] = random.integers(-2, 8, (batch, 16, 2), np.int32)

    def results(**more):
        with block(options | more) as (mesh, apply, parameters):

            def loss(parameters, x):
                y, balance, update = apply(parameters, x, **inputs)
                return jnp.sum(y * target) + (0 if balance is None else balance), (
                    y,
                    balance,
                    update,
                )

            return mesh, jax.device_get(jax.jit(jax.grad(loss, (0, 1), True))(parameters, x))

    _, expected = results(sparse_matmul=False)
    mesh, actual = results(**dict(sparse))
    with ep.shared_group(mesh, axes) as group:  # It is closed so that the next case counts anew.
        group.check()
        assert group.stats()["calls"] > 0
    paths, structure = jax.tree.flatten_with_path(expected)
    assert jax.tree.structure(actual) == structure
    errors = {}
    for (path, wanted), got in zip(paths, jax.tree.leaves(actual), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), path
        got, wanted = np.float32(got), np.float32(wanted)
        errors[jax.tree_util.keystr(path)] = abs(got - wanted).max() / (abs(wanted).max() or 1)
    assert all(error <= tolerance for error in errors.values()), errors
    return max(errors.values())


def check_remat_names():
    with block({}) as (_, apply, parameters):
        x = np.ones((4, 16, 64), np.float32)

        def saved(*names):
            policy = jax.checkpoint_policies.save_only_these_names(*names)
            layer = jax.checkpoint(lambda *a: apply(*a)[0].sum(), policy=policy)
            with contextlib.redirect_stdout(io.StringIO()) as text:
                print_saved_residuals(layer, parameters, x)
            return len(text.getvalue().splitlines())

        names = ("moe_x_sorted", "moe_mlpwi_0", "moe_mlpwi_1", "moe_mlpwo")
        assert saved(*names) == saved() + len(names)


def check_refusals():
    for name, value in (("sparse_matmul", False), ("quantization", "int8"), ("use_m3_model", True)):
        with tempfile.TemporaryDirectory() as folder:
            config = maxtext_train.configure(folder, {name: value})
        with pytest.raises(NotImplementedError, match=f"does not cover {name}={value}"):
            model_creation_utils.from_config(config, rngs=nnx.Rngs(0))
    with (
        block({"ragged_buffer_factor": 1.5}) as (_, apply, parameters),
        pytest.raises(NotImplementedError, match=r"does not cover ragged_buffer_factor=1\.5"),
    ):
        jax.eval_shape(apply, parameters, np.ones((4, 16, 64), np.float32))


def check_fp8():
    adapter.install(capacity="worst_case", mode="high_throughput", wire_dtype=jnp.float8_e4m3fn)
    assert compare(tolerance=0.1) > 1e-3
    adapter.install()


CHECKS = {"fp8": check_fp8, "remat_names": check_remat_names, "refusals": check_refusals}

if __name__ == "__main__":
    adapter.install()
    for case in sys.argv[1:] or [*CASES, *CHECKS]:
        if case in CHECKS:
            CHECKS[case]()
        else:
            print(f"{case}: the greatest relative difference is {compare(**CASES[case]):.1e}")
    print("done")
