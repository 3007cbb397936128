"""Adapters that put `jax_uccl_ep.moe` in place of a training framework's own MoE block.

Each module has an `install()`, and imports its framework only when that is called.
"""
