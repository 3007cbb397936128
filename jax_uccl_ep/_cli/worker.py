"""Runs in each process of `jax-uccl-ep launch`: joins the others, and then runs the script."""

import ctypes
import json
import os
import signal
import sys
import traceback
from typing import NoReturn

_PR_SET_PDEATHSIG = 1


def _fail(status: int) -> NoReturn:
    """Exits at once. An orderly exit would wait for the script's threads and XLA's collectives."""
    try:
        from jax_uccl_ep._src.runtime import lifetime

        lifetime.close_in_a_hurry(list(lifetime.open_groups.values()))
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def main() -> None:
    runner, launcher, coordinator, processes, rank, *command = sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(launcher):
        _fail(1)

    import jax

    from jax_uccl_ep._cli.run import Runner
    from jax_uccl_ep._src.runtime import lifetime

    lifetime.under_launcher = True
    jax.distributed.initialize(
        coordinator,
        int(processes),
        int(rank),
        # Process 0 always starts a coordinator. It goes unused, so any port will do.
        coordinator_bind_address=coordinator.rpartition(":")[0] + ":0",
        cluster_detection_method="deactivate",
    )
    try:
        Runner(**json.loads(runner)).run(command)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            if stop.code:
                _fail(stop.code % 256 or 1)
        else:
            print(stop.code, file=sys.stderr)
            _fail(1)
    except BaseException:
        traceback.print_exc()
        _fail(1)


if __name__ == "__main__":
    main()
