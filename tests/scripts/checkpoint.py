"""Each process loads a layer from a folder of its own, and they save it together."""

import sys
from pathlib import Path

import jax
from support import make_group, make_mesh

from jax_uccl_ep.flax import load_moe, save_moe

root = Path(sys.argv[1])
with make_group(make_mesh(expert=2)) as group:
    layer = load_moe(root / str(jax.process_index()), 1, group=group)
    save_moe(layer, root / "saved", 1)
    assert (root / "saved" / "config.json").exists()
    try:
        save_moe(layer, root / "saved", 1, architecture="mixtral")
    except (ValueError, RuntimeError) as error:
        print(f"{type(error).__name__}: {error}")
