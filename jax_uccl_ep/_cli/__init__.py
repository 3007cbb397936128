"""The `jax-uccl-ep` command."""
