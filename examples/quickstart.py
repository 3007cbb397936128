"""One expert-parallel layer and its gradient, on a data x expert mesh of virtual devices."""

import jax
import jax.numpy as jnp

import jax_uccl_ep as ep

if not jax.distributed.is_initialized():
    jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.make_mesh((jax.device_count() // 2, 2), ("data", "expert"))
jax.set_mesh(mesh)
group = ep.Group(mesh, "expert")


def loss(w: tuple[jax.Array, jax.Array], x: jax.Array, router: jax.Array) -> jax.Array:
    weights, ids = jax.lax.top_k(jax.nn.softmax(x @ router), 2)  # [T, K]
    rows, routing = ep.dispatch(x, ids, weights, group=group, num_experts=8, capacity="worst_case")
    hidden = jax.nn.silu(ep.grouped_matmul(rows, w[0], routing))  # [shards, C, 128]
    y = ep.combine(ep.grouped_matmul(hidden, w[1], routing), routing)  # [T, 64]
    return jnp.mean((y - x) ** 2)


keys = jax.random.split(jax.random.key(0), 4)
x, router = jax.random.normal(keys[0], (256, 64)), jax.random.normal(keys[1], (64, 8))
w_in = jax.random.normal(keys[2], (8, 64, 128), out_sharding=jax.P("expert")) / 8
w_out = jax.random.normal(keys[3], (8, 128, 64), out_sharding=jax.P("expert")) / 11
value, (d_in, _) = jax.jit(jax.value_and_grad(loss))((w_in, w_out), x, router)
group.check()  # Raises if a dispatch overflowed or a rank was lost.
print(f"loss {value:.4f}, gradient {jax.typeof(d_in)}\n{group.describe()}")
