"""Trains a tiny copy of Levanter's Snowball MoE with Levanter's trainer, on CPUs and offline.

    JAX_NUM_CPU_DEVICES=4 python examples/levanter_train.py reference
    JAX_NUM_CPU_DEVICES=4 python examples/levanter_train.py override
    JAX_NUM_CPU_DEVICES=8 python examples/levanter_train.py adapter --fsdp 2 --tensor 2
    jax-uccl-ep launch -n 2 --transport tcp examples/levanter_train.py adapter

Each prints the same losses. docs/guides/levanter.md says what to install.
"""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import haliax as hax
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from levanter.checkpoint import CheckpointerConfig
from levanter.distributed import DistributedConfig
from levanter.grug.grug_moe import MoEExpertMlp
from levanter.grug.loss import fused_linear_softmax_cross_entropy_loss
from levanter.models.snowball import SnowballConfig
from levanter.tracker import NoopConfig
from levanter.trainer import Trainer, TrainerConfig
from levanter.utils.mesh import MeshConfig

import jax_uccl_ep as ep
import jax_uccl_ep.adapters.levanter

BATCH, POSITION, VOCAB = hax.Axis("batch", 8), hax.Axis("position", 16), hax.Axis("vocab", 64)
STEPS = 4
BATCH_AXES = ["replica_dcn", "data", "expert"]
MODEL = SnowballConfig(
    vocab_size=VOCAB.size,
    max_seq_len=POSITION.size,
    hidden_dim=32,
    intermediate_dim=48,
    shared_expert_intermediate_dim=16,
    num_experts=8,
    num_experts_per_token=2,
    num_heads=2,
    num_kv_heads=2,
    head_dim=16,
    attention_implementation="reference",
)


def adopt(block: str) -> None:
    """This is all that a training script of your own needs, before it starts to train."""
    if block == "override":
        ep.override_ragged_all_to_all()
    elif block == "adapter":
        jax_uccl_ep.adapters.levanter.install()


def place(array: np.ndarray, mesh: Mesh, spec: jax.P) -> jax.Array:
    sharding = jax.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def make_model(config: SnowballConfig, mesh: Mesh) -> Any:
    """Draws the parameters with NumPy. Compiling Levanter's initialiser would double the time."""
    random = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> jax.Array:
        values = random.normal(1 if like.ndim == 1 else 0, 0.2, like.shape)
        return place(values.astype(like.dtype), mesh, like.sharding.spec)

    return jax.tree.map(draw, jax.eval_shape(lambda: config.build(VOCAB, key=jax.random.key(0))))


def without_drops(model: Any, mesh: Mesh) -> Any:
    """Gives Levanter's own blocks room for every token, so that they agree with the adapter."""

    def is_experts(node: Any) -> bool:
        return isinstance(node, MoEExpertMlp)

    def with_room(node: Any) -> Any:
        factor = 2.0 * mesh.shape["expert"]
        return dataclasses.replace(node, capacity_factor=factor) if is_experts(node) else node

    return jax.tree.map(with_room, model, is_leaf=is_experts)


def make_batch(mesh: Mesh) -> tuple[hax.NamedArray, ...]:
    """Returns sequences that count upwards from random starts, and each token's successor."""
    starts = np.random.default_rng(0).integers(VOCAB.size, size=(BATCH.size, 1), dtype=np.int32)
    counts = starts + np.arange(POSITION.size, dtype=np.int32)
    spec = jax.P(tuple(BATCH_AXES))
    arrays = (place((counts + shift) % VOCAB.size, mesh, spec) for shift in (0, 1))
    return tuple(hax.named(array, (BATCH, POSITION)) for array in arrays)


def loss(model: Any, batch: tuple[hax.NamedArray, ...], *, key: Any = None) -> jax.Array:
    tokens, labels = batch
    hidden, head = model.activations(tokens), model.get_lm_head()
    return fused_linear_softmax_cross_entropy_loss(hidden.array, head.array, labels.array)


def train(block: str, *, fsdp: int, tensor: int, layers: int) -> tuple[list[float], Mesh]:
    """Returns each step's loss, and the mesh, whose expert axis has the devices that are left."""
    implementation = "ragged_all_to_all" if block == "override" else "ring"
    snowball = dataclasses.replace(MODEL, num_layers=layers, moe_implementation=implementation)
    with tempfile.TemporaryDirectory() as folder:
        config = TrainerConfig(
            id="example",
            mesh=mesh_config(fsdp, tensor),
            use_explicit_mesh_axes=True,
            train_batch_size=BATCH.size,
            num_train_steps=STEPS,
            tracker=NoopConfig(),
            checkpointer=CheckpointerConfig(base_path=folder),
            log_dir=Path(folder),
            log_jaxprs=False,
            log_xla_hlo=False,
            # `jax-uccl-ep launch` has joined the processes already.
            distributed=DistributedConfig(initialize_jax_distributed=False),
        )
        with Trainer(config, optax.sgd(0.2), loss, add_default_hooks=False) as trainer:
            mesh = trainer.device_mesh
            model = make_model(snowball, mesh)
            if block != "adapter":
                model = without_drops(model, mesh)
            state = trainer.initial_state(jax.random.key(1), model)
            steps = trainer.training_steps(state, [make_batch(mesh)] * STEPS)
            return [step.loss for step in steps], mesh


def mesh_config(fsdp: int, tensor: int) -> MeshConfig:
    return MeshConfig(
        axes={"data": fsdp, "context": 1, "expert": -1, "model": tensor},
        compute_mapping={"batch": BATCH_AXES},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("block", choices=["reference", "override", "adapter"])
    parser.add_argument("--fsdp", type=int, default=1, help="the size of the data axis")
    parser.add_argument("--tensor", type=int, default=1, help="the size of the model axis")
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()
    if jax.device_count() < 2 * args.fsdp * args.tensor:
        parser.error("the expert axis needs two or more devices: set JAX_NUM_CPU_DEVICES")

    adopt(args.block)
    losses, mesh = train(args.block, fsdp=args.fsdp, tensor=args.tensor, layers=args.layers)
    print("losses:", *(f"{value:.5f}" for value in losses))
    if args.block != "reference":
        group = ep.shared_group(mesh, "expert")
        group.check()
        print("calls of our kernels:", group.stats()["calls"])


if __name__ == "__main__":
    main()
