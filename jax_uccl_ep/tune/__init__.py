"""The K-Search tuner behind `jax-uccl-ep tune`. It has no Python interface."""
