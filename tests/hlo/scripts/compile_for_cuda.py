"""Compiles programs with XLA's CUDA plugin for imagined H100s, and saves what came of each.

    compile_for_cuda.py FOLDER SCENARIO

FOLDER/NAME.hlo gets each program's scheduled HLO, and FOLDER/NAME.thunks what the host runs.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import plugin_passes
from jax import lax
from jax.experimental import topologies
from jax.extend import xla

import jax_uccl_ep as ep

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100"  runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""


def array(shape, dtype="bfloat16", axes=("expert",)):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))


def save(name, function, *inputs, **options):
    dump = folder / name
    text = jax.jit(function).lower(*inputs).compile({"xla_dump_to": str(dump), **options}).as_text()
    dump.with_suffix(".hlo").write_text(text)
    # If XLA has captured any thunks in a graph, a second file has the sequence after that.
    dump.with_suffix(".thunks").write_text(max(dump.glob("*.thunk_sequence*.txt")).read_text())


def trip(group, x, ids, experts=lambda rows: rows):
    rows, routing = ep.dispatch(x, ids, group=group, num_experts=8, capacity=512)
    return ep.combine(experts(rows), routing)


def calls():
    x, ids = array((1024, 256)), array((1024, 2), "int32")
    for capture in (False, True):
        group = ep.Group(mesh, "expert", connect=False, graph_capture=capture)
        print(group.describe())

        def loss(x, weights, ids, group=group):
            rows, routing = ep.dispatch(x, ids, weights, group=group, num_experts=8, capacity=512)
            return (ep.combine(rows, routing) ** 2).sum()

        inputs = x, array(ids.shape, "float32"), ids
        save(f"capture_{capture}", jax.grad(loss, (0, 1)), *inputs, xla_gpu_graph_min_graph_size=1)


def ragged():
    group = ep.Group(mesh, "expert", connect=False)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"))
    def exchange(x, indices):
        return ep.ragged_all_to_all(x, 2 * x, *indices, axis_name="expert", group=group)

    step = jax.value_and_grad(lambda *inputs: (exchange(*inputs) ** 2).sum())
    inputs = array((1024, 256)), [array((mesh.size**2,), "int32")] * 4
    save("ragged", step, *inputs)

    def beside_a_gather(w, *inputs):
        return jax.lax.with_sharding_constraint(w, jax.NamedSharding(mesh, jax.P())), step(*inputs)

    save(
        "beside",
        beside_a_gather,
        array((1 << 16, 1024)),
        *inputs,
        xla_gpu_enable_latency_hiding_scheduler=True,
    )


def overlap():
    xs, ids = array((2, 1024, 256), axes=(None, "expert")), array((1024, 2), "int32")
    ws = [array((256, 256), axes=())] * 2
    group = ep.Group(mesh, "expert", connect=False)

    def microbatches(xs, ids, ws):
        pairs = zip(xs, ws, strict=True)  # Each microbatch is a slice of `xs`.
        return [trip(group, x, ids, lambda rows, w=w: jnp.tanh(rows @ w)) for x, w in pairs]

    def crowd(xs, ids, ws):
        """Gives the scheduler a loop of calls, a split call and a collective to overlap too."""
        looped = lax.scan(lambda x, _: (trip(group, x, ids), None), xs[0] + 1, length=2)[0]
        pending = ep.dispatch_start(xs[1] + 1, ids, group=group, num_experts=8, capacity=512)
        return microbatches(xs, ids, ws), looped, pending.finish()[0], xs[0].sum(0)

    # Before 0.12, XLA overlaps work only in a computation that has a collective of its own.
    save("microbatches", lambda xs, *rest: (microbatches(xs, *rest), xs.sum()), xs, ids, ws)
    limits = {"xla_gpu_experimental_parallel_collective_overlap_limit": 4}
    streams = {"xla_gpu_experimental_enable_collective_multi_streaming": True}
    save("crowd", crowd, xs, ids, ws, **limits, **streams)


def training():
    def with_gradients(rows, w, sizes):
        out, pullback = jax.vjp(lambda rows, w: ep.grouped_matmul(rows, w, sizes), rows, w)
        return out, *pullback(out)

    step = jax.shard_map(
        with_gradients, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert")
    )
    save(
        "kernels", step, array((8 * 40960, 7168)), array((256, 7168, 2048)), array((256,), "int32")
    )
    with jax.default_matmul_precision("BF16_BF16_F32"):  # The kernels take no named algorithm.
        save("loop", step, array((8 * 64, 16)), array((16, 16, 16)), array((16,), "int32"))


def decode():
    """Compiles DeepSeek-V3's routed experts for 128 tokens a rank, and a `moe` that must wait."""
    from jax_uccl_ep.flax import linen

    def save_layer(name, capture, **options):
        group = ep.Group(mesh, "expert", connect=False, **capture)
        layer = linen.MoE(7168, 2048, 256, 8, group=group, param_dtype="bfloat16", **options)
        x = array((8 * 128, 7168))
        params = jax.tree.map(
            lambda a: array(a.shape, a.dtype, ("expert",) if a.ndim == 3 else ()),
            jax.eval_shape(layer.init, jax.random.key(0), x),
        )
        save(name, lambda params, x: layer.apply(params, x)[0], params, x)

    save_layer("default", {})
    save_layer("captured", {"graph_capture": True}, router=ep.routers.Sigmoid())

    def in_rounds(x, ids):
        return ep.moe(x, ids, None, lambda _, rows, __: rows, (), group=group, num_experts=8)

    group = ep.Group(mesh, "expert", connect=False)
    save("rounds", in_rounds, array((64, 16)), array((64, 2), "int32"))


jax.devices()
if jax.__version_info__ < (0, 11):
    xla.register_hlo_module_transformation = plugin_passes.register
topology = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x8")
mesh, folder = jax.sharding.Mesh(np.array(topology.devices), ("expert",)), Path(sys.argv[1])
{f.__name__: f for f in (calls, ragged, overlap, training, decode)}[sys.argv[2]]()
