"""Trains a tiny Qwen3-MoE in unmodified MaxText, with this library exchanging its tokens.

    python examples/maxtext_train.py adapter steps=10 ici_tensor_parallelism=2
    jax-uccl-ep launch -n 2 --devices 2 --transport tcp examples/maxtext_train.py override

It prints the losses, and what the library sent. maxtext_tiny.yml has MaxText's configuration, and
docs/guides/frameworks.md has the installation.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import jax_uccl_ep as ep
from jax_uccl_ep.adapters import maxtext as adapter

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then runs without Google Cloud's libraries.
os.environ["HF_HUB_OFFLINE"] = "1"

DEVICES = 4
CONFIG = Path(__file__).with_name("maxtext_tiny.yml")


def configure(folder: str, options: Mapping[str, Any]) -> Any:
    """Returns MaxText's configuration for a run that writes only to `folder`."""
    from maxtext.trainers.pre_train import train

    merged = {"base_output_directory": folder, **options}
    arguments = [f"{name}={value}" for name, value in merged.items()]
    return train.initialize(["train.py", str(CONFIG), *arguments])[0]


def expert_group(config: Any) -> ep.Group:
    """Returns the group that both the override and the adapter use."""
    from maxtext.utils import maxtext_utils

    return ep.shared_group(maxtext_utils.get_mesh_from_config(config), "expert")


def train(options: Mapping[str, Any]) -> tuple[Any, list[dict[str, float]]]:
    """Runs MaxText's trainer, and returns its configuration and each step's metrics."""
    from maxtext.trainers.pre_train.train import run

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        config = configure(folder, {**options, "metrics_file": metrics})
        run(config, None)
        return config, list(map(json.loads, metrics.read_text().splitlines()))


def option(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("way", choices=["override", "adapter", "dense"], help="dense is MaxText's own reference")
    add("options", nargs="*", type=option, metavar="NAME=VALUE", help="MaxText's options")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", DEVICES)

    if args.way == "override":
        ep.override_ragged_all_to_all()
    if args.way == "adapter":
        adapter.install()
    config, steps = train({"sparse_matmul": args.way != "dense", **dict(args.options)})

    for step, metrics in enumerate(steps):
        print(f"step {step}: loss {metrics['learning/loss']:.6f}")
    if args.way != "dense":
        group = expert_group(config)
        group.check()
        stats = group.stats()
        sent = "{bytes_direct} bytes directly and {bytes_network} by the network".format(**stats)
        print(f"jax_uccl_ep made {stats['calls']} calls, which sent {sent}")


if __name__ == "__main__":
    main()
