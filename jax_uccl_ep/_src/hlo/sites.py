"""Numbers the calls of each compiled program, so that ranks can tell them apart.

A counter at trace or lowering time would repeat under an inner `jit`, `checkpoint` or an unrolled
`scan`. So every call is lowered with one placeholder, and a compiler pass overwrites each copy that
is left. The replacement has the same length, and ends with the call's source line, for messages.

On a CPU the pass also marks the calls that no other can overlap, which need no sequencer.
On a GPU the schedule orders the calls, and the numbers let ranks notice that they differ. A call
that the pass has missed is an error, because JAX does not always say that a plugin refused it.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax.extend import source_info_util, xla

from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.hlo import proto, schedule
from jax_uccl_ep._src.hlo.call_graph import lone_calls
from jax_uccl_ep._src.kernels.devices import vendor_of

# An exported program keeps its placeholders, so they say which handlers its calls were made for.
PLACEHOLDER = f"jax_uccl_ep.site.{native.ABI_VERSION}".ljust(
    native.SITE_NAME_CHARS + native.SITE_NUMBER_CHARS + native.SITE_SOURCE_CHARS, "?"
)

# JAX leaves this package's frames out of the metadata, so the innermost frame is the user's.
source_info_util.register_exclusion(str(Path(__file__).parents[2]) + os.sep)


def _source_of(module: Any, instruction: Any) -> bytes:
    """Returns the user's file and line from XLA's metadata, or nothing if they are not known.

    As an attribute of the call they would be part of the compilation cache's key, and any edit of
    the file would miss the cache.
    """
    index, frame = module.stack_frame_index, instruction.metadata.stack_frame_id
    if not 0 < frame <= len(index.stack_frames):  # The tables are numbered from 1.
        return b""
    location = index.file_locations[index.stack_frames[frame - 1].file_location_id - 1]
    return b"%s:%d" % (index.file_names[location.file_name_id - 1], location.line)


def _fit(source: bytes) -> bytes:
    """Keeps the end of a long path, and only bytes that need no escape in an attribute."""
    width = native.SITE_SOURCE_CHARS
    source = re.sub(rb"[^\w./:<>+@ -]", b"_", source)
    return (b"..." + source[3 - width :] if len(source) > width else source).ljust(width)


def number_sites(serialised: bytes, *, on_cpu: bool = False) -> bytes | None:
    mark = PLACEHOLDER.encode()
    if other := re.search(rb"jax_uccl_ep\.site\.(?!%d\?)(\d+)\?" % native.ABI_VERSION, serialised):
        raise ValueError(
            f"jax_uccl_ep: this program was exported for interface version {int(other[1])}, but "
            f"the installed library has {native.ABI_VERSION}: export it again"
        )
    if mark not in serialised:
        return None
    module = proto.Module.FromString(serialised)
    name = re.sub(rb"[^\w<>-]", b"_", module.name or b"a program")
    name = name[: native.SITE_NAME_CHARS].ljust(native.SITE_NAME_CHARS, b".")
    numbers, lone = itertools.count(), lone_calls(module, mark) if on_cpu else set()
    for computation in module.computations:
        for call in filter(lambda i: proto.has_mark(i, mark), computation.instructions):
            alone = (computation.id, call.id) in lone
            number = b"%d%0*d" % (alone, native.SITE_NUMBER_CHARS - 1, next(numbers))
            proto.replace_mark(call, mark, name + number + _fit(_source_of(module, call)))
    if not on_cpu:
        schedule.annotate(module)
    return module.SerializeToString()


def register_pass(device: Any) -> None:
    """Registers the passes for `device`'s platform. At import, this could start JAX's backends."""
    _register("cpu", xla.PipelineStage.POST_SCHEDULER, _number_sites_on_cpu)
    if vendor := vendor_of(device):
        # Numbering precedes scheduling, so ranks whose schedules differ see a mismatch of numbers.
        # Versions of JAX differ in the name that they want, and some raise for the other.
        for name in {vendor, device.platform}:
            with contextlib.suppress(RuntimeError):
                _register(name, xla.PipelineStage.POST_SCHEDULER, schedule.amend)
                _register(name, xla.PipelineStage.PRE_SCHEDULER, number_sites)


def _number_sites_on_cpu(serialised: bytes) -> bytes | None:
    return number_sites(serialised, on_cpu=True)


@functools.cache
def _register(
    platform: str, stage: xla.PipelineStage, run: Callable[[bytes], bytes | None]
) -> None:
    name = f"jax_uccl_ep_{run.__name__}_{platform}"
    xla.register_hlo_module_transformation(run, name=name, stage=stage, platforms=platform)
