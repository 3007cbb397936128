"""`grouped_matmul` beside a dense batched product of the same useful work, and `ragged_dot`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_uccl_ep as ep
from jax_uccl_ep._bench import workloads
from jax_uccl_ep._bench.timing import Table, interleaved

_EXPERTS, _ROWS, _INNER, _OUTER = workloads.REAL_EXPERTS, 8192, 1024, 512
_RAGGED_REPEATS = 1  # It takes seconds.


def _dense(rows: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
    return (rows.reshape(_EXPERTS, -1, _INNER) @ w).reshape(_ROWS, _OUTER)


def _backward(product: Callable[..., Any], rows: Any, w: Any, sizes: Any, cotangent: Any) -> Any:
    return jax.vjp(lambda rows, w: product(rows, w, sizes), rows, w)[1](cotangent)


def compare(repeats: int) -> Iterator[Table]:
    random = np.random.default_rng(0)
    all_sizes = {
        "equal": np.full(_EXPERTS, _ROWS // _EXPERTS),
        "real": np.bincount(workloads.real_ids(_ROWS).ravel()[:_ROWS], minlength=_EXPERTS),
    }
    for dtype in ("float32", "bfloat16"):
        rows, w, cotangent = (
            jnp.asarray(random.standard_normal(shape, np.float32), dtype)
            for shape in ((_ROWS, _INNER), (_EXPERTS, _INNER, _OUTER), (_ROWS, _OUTER))
        )
        for groups, sizes in all_sizes.items():
            operands = (rows, w, jnp.asarray(sizes, jnp.int32))
            runs: dict[tuple[str, str], Any] = {}
            for name, product in {"grouped_matmul": ep.grouped_matmul, "dense": _dense}.items():
                runs[name, "forward_ms"] = functools.partial(jax.jit(product), *operands)
                backward = jax.jit(functools.partial(_backward, product))
                runs[name, "backward_ms"] = functools.partial(backward, *operands, cotangent)
            times = interleaved(runs, repeats, collective=False)
            ragged = {
                ("ragged_dot", "forward_ms"): functools.partial(jax.jit(lax.ragged_dot), *operands)
            }
            times |= interleaved(ragged, _RAGGED_REPEATS, collective=False)
            table: dict[str, dict[str, float]] = {}
            for (name, column), time in times.items():
                table.setdefault(name, {})[column] = time
            table["over dense (x)"] = {
                column: time / table["dense"][column]
                for column, time in table["grouped_matmul"].items()
            }
            shape = f"{_EXPERTS} x {_INNER} x {_OUTER}"
            yield Table(
                "matmul", {"dtype": dtype, "groups": groups, "rows": _ROWS, "w": shape}, table
            )
