"""Times MaxText's training step between two hosts, on its own exchanges and on this library's.

The model is one layer of Granite 3.1 1B's proportions, made narrower, with MaxText's default remat
and optimiser. The step is timed on a free link and on a throttled one. It needs root, and the
packages of tests/frameworks/requirements-maxtext.txt.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import two_hosts
from jax.experimental import multihost_utils

import jax_uccl_ep as ep
from jax_uccl_ep._cli.benchmarks.timing import Table
from jax_uccl_ep.adapters import maxtext as adapter

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import maxtext_train

DROPPING = "capacity 1.25 (drops)"
# MaxText's remaining exchange is `ragged_all_to_all`, which XLA does not have for CPUs.
OWN: dict[str, dict[str, Any]] = {
    "dense": {"sparse_matmul": False},
    DROPPING: {
        "sparse_matmul": False,
        "capacity_factor": 1.25,
        "moe_dispatch_no_expert_sharding": True,
    },
    "ring of experts": {"use_ring_of_experts": True},
    "FSDP, no expert axis": {"ici_expert_parallelism": 1, "ici_fsdp_parallelism": -1},
}
OURS = {"override": ep.override_ragged_all_to_all, "adapter": adapter.install}
TOLERANCE = 1e-4


class Step:
    """MaxText's compiled training step, with its state and one batch."""

    def __init__(self, options: dict[str, Any]) -> None:
        from flax import linen, nnx
        from maxtext.trainers.pre_train.train import train_step
        from maxtext.utils import sharding, train_utils

        with tempfile.TemporaryDirectory() as folder:
            self.config = config = maxtext_train.configure(folder, options)
            _, _, shardings, _, mesh, _, _, loader, *_, state = train_utils.setup_train_loop(
                config, None
            )
        graph, self.state = nnx.split(state)
        of_parameters, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
        jitted, _ = train_utils.jit_train_and_eval_step(
            config, graph, mesh, self.state, shardings, train_step, params_shardings=of_parameters
        )
        self.batch = loader.load_next_batch()
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            self.compiled = jitted.lower(self.state, self.batch).compile()

    def __call__(self) -> float:
        """Takes a step, and returns its loss."""
        self.state, metrics = jax.block_until_ready(self.compiled(self.state, self.batch))
        return float(metrics["scalar"]["learning/loss"])


def model(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "base_num_decoder_layers": 1,
        "base_emb_dim": args.hidden,
        "base_mlp_dim": args.hidden // 2,
        "base_moe_mlp_dim": args.hidden // 2,
        "head_dim": args.hidden // 4,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "max_target_length": args.tokens,
        "learning_rate": 3e-5,
    }


def contenders(args: argparse.Namespace) -> dict[str, Step]:
    """Compiles MaxText's own steps first, because the override and the adapter are permanent."""
    steps = {name: Step(model(args) | options) for name, options in OWN.items()}
    for name, install in OURS.items():
        install()
        steps[name] = Step(model(args))
    losses = {name: step() for name, step in steps.items()}
    if any(not abs(losses[n] - losses["dense"]) < TOLERANCE for n in steps if n != DROPPING):
        raise RuntimeError(f"the first step's losses differ: {losses}")
    return steps


def measure(steps: dict[str, Step], repeats: int) -> dict[str, np.ndarray]:
    """Returns each step's median milliseconds and megabytes sent, for the host that has most."""

    def once(name: str) -> np.ndarray:
        multihost_utils.sync_global_devices("before")
        start, sent = time.perf_counter(), two_hosts.bytes_sent()
        steps[name]()
        multihost_utils.sync_global_devices("after")
        mine = [1e3 * (time.perf_counter() - start), (two_hosts.bytes_sent() - sent) / 1e6]
        if jax.process_index() == 0:
            print(f"{name}: {mine[0]:.0f} ms", file=sys.stderr)
        return multihost_utils.process_allgather(np.array(mine, np.float32)).max(0)

    orders = (np.roll(list(steps), i).tolist() for i in range(repeats))
    samples = [{name: once(name) for name in order} for order in orders]
    return {name: np.median([sample[name] for sample in samples], 0) for name in steps}


def across_the_link(args: argparse.Namespace) -> Table:
    ep.configure_shared_groups(transport="tcp", ranks_per_host=args.ranks_per_host)
    steps = contenders(args)
    free = measure(steps, args.repeats)
    milliseconds, megabytes = min((free[name] for name in OWN), key=lambda pair: pair[0])
    rate = args.megabits or math.ceil(8e3 * megabytes / milliseconds)
    two_hosts.throttle(rate)
    throttled = measure(steps, args.repeats)
    group = maxtext_train.expert_group(steps["adapter"].config)
    group.check()

    best = min(throttled[name][0] for name in OWN)
    rows = {
        name: {
            "free_ms": free[name][0],
            "throttled_ms": throttled[name][0],
            "speed-up (x)": best / throttled[name][0],
            "sent_mb": throttled[name][1],
            "temporaries_mb": step.compiled.memory_analysis().temp_size_in_bytes / 1e6,
            **({"buffer_mb": group.buffer_bytes / 1e6} if name in OURS else {}),
        }
        for name, step in steps.items()
    }
    shape = {"ranks": group.size, "hidden": args.hidden, "tokens": args.tokens}
    return Table("maxtext", shape | {"dtype": "float32", "megabits": rate}, rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks-per-host", type=int, default=4, help="CPU devices on each host")
    add("--hidden", type=int, default=128, help="the model's width")
    add("--tokens", type=int, default=256, help="for each rank")
    add(
        "--megabits",
        type=int,
        help="the link's rate; by default, the fastest of MaxText's own steps needs as long to "
        "send its bytes as it takes on the free link",
    )
    add("--repeats", type=int, default=3, help="how many times each step is timed on each link")
    add("--host", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.host is None:
        return two_hosts.start()
    two_hosts.join(args.host, args.ranks_per_host)
    table = across_the_link(args)
    if args.host == 0:
        print(f"\n{table}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
