"""Gets stuck on a peer that never comes, in the way that the argument names."""

import contextlib
import signal
import sys

import jax
import numpy as np
from support import IDS, X, make_group, make_mesh, per_rank

import jax_uccl_ep as ep

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
jax.config.update("jax_num_cpu_devices", 2)
group = make_group(make_mesh(expert=2), timeout=3600)


def exchange(x, ids):
    return ep.combine(*ep.dispatch(x, ids, group=group, num_experts=8, capacity=16))


def model(x, ids):
    return jax.lax.cond(jax.lax.axis_index("expert"), exchange, lambda x, _: x, x, ids)


program = jax.jit(per_rank(group, model)).lower(X, IDS).compile()
print("launching", flush=True)
match sys.argv[1]:
    case "exit":
        program(X, IDS)
    case "result":
        np.asarray(program(X, IDS))
    case "check" | "close" as method:
        program(X, IDS)
        getattr(group, method)()
    case "caught":
        result = program(X, IDS)
        for _ in range(2):
            with contextlib.suppress(KeyboardInterrupt):
                result.block_until_ready()
        sys.exit(group.flight_record().count("failed"))
    case "queue":
        while True:
            program(X, IDS)
