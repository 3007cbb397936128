"""Waits, with a deadline, for the programs that have been launched on a mesh."""

import queue
import threading
from concurrent.futures import Future

import jax
import jax.numpy as jnp


class Barrier:
    """A device runs its programs in order, so one that does nothing marks the end of them.

    Launching it can itself block, so that is left to a thread. The thread is started early, because
    Python may refuse to start one at exit.
    """

    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._marker = jax.jit(
            jax.shard_map(lambda: jnp.zeros((), "int32"), mesh=mesh, in_specs=(), out_specs=jax.P())
        )
        self._requests: queue.SimpleQueue[Future[None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="jax_uccl_ep-barrier", daemon=True)
        self._thread.start()

    def request(self) -> Future[None]:
        """Done when all that was launched before now has finished."""
        reached: Future[None] = Future()
        self._requests.put(reached)
        return reached

    def stop(self, patience: float) -> None:
        self._requests.put(None)
        self._thread.join(patience)

    def _serve(self) -> None:
        while (reached := self._requests.get()) is not None:
            try:
                self._marker().block_until_ready()
            except Exception as error:
                reached.set_exception(error)
            else:
                reached.set_result(None)
