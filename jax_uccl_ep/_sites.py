"""Numbers the calls of each compiled program, so that ranks can tell them apart.

A counter at trace or lowering time would repeat under an inner `jit`, `checkpoint` or an unrolled
`scan`. So every call is lowered with one placeholder, and a compiler pass overwrites each copy that
is left. The replacement has the same length, so the serialised module stays valid. It ends with
the call's source line, for messages.

On a CPU it also marks the calls that can never be ready beside another, which need no sequencer.
On a GPU the stream orders the calls, and the numbers only let ranks notice that they differ. There
a call runs even if the pass has not.
"""

import contextlib
import functools
import itertools
import re
from typing import Any

from jax.extend import xla

from jax_uccl_ep._call_graph import lone_calls
from jax_uccl_ep._devices import vendor_of
from jax_uccl_ep._extension import native
from jax_uccl_ep._sources import sources

PLACEHOLDER = "jax_uccl_ep.site".ljust(
    native.SITE_NAME_CHARS + native.SITE_NUMBER_CHARS + native.SITE_SOURCE_CHARS, "?"
)


def _module_name(module: bytes) -> bytes:
    """Reads the first field of an HloModuleProto: a tag, a varint length and the name."""
    header = re.match(rb"\x0a([\x80-\xff]*[\x00-\x7f])", module)
    if header is None:
        return b"a program"
    length = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(header[1]))
    return re.sub(rb"[^\w<>-]", b"_", module[header.end() : header.end() + length])


def _fit(source: bytes) -> bytes:
    """Keeps the end of a long path, and only bytes that need no escape in an attribute."""
    width = native.SITE_SOURCE_CHARS
    source = re.sub(rb"[^\w./:<>+@ -]", b"_", source)
    return (b"..." + source[3 - width :] if len(source) > width else source).ljust(width)


def number_sites(module: bytes, *, on_cpu: bool = False) -> bytes | None:
    if PLACEHOLDER.encode() not in module:
        return None
    name = _module_name(module)[: native.SITE_NAME_CHARS].ljust(native.SITE_NAME_CHARS, b".")
    numbers, lone = itertools.count(), lone_calls(module, PLACEHOLDER.encode()) if on_cpu else []
    lines = sources(module, PLACEHOLDER.encode())

    def site(match: re.Match[bytes]) -> bytes:
        alone = any(match.start() in span for span in lone)
        line = next((line for span, line in lines.items() if match.start() in span), b"")
        return b"%s%d%0*d%s" % (
            name,
            alone,
            native.SITE_NUMBER_CHARS - 1,
            next(numbers),
            _fit(line),
        )

    return re.sub(re.escape(PLACEHOLDER.encode()), site, module)


def register_pass(device: Any) -> None:
    """For the platform of `device`. Not done at import, because it may start JAX's backends."""
    _register("cpu", xla.PipelineStage.POST_SCHEDULER)
    if vendor := vendor_of(device):
        # Before scheduling, so that processes whose schedules differ come to different numbers.
        # Versions of JAX differ in the name that they want, and a plugin may take no passes.
        for name in {vendor, device.platform}:
            with contextlib.suppress(RuntimeError):
                _register(name, xla.PipelineStage.PRE_SCHEDULER)


@functools.cache
def _register(platform: str, stage: xla.PipelineStage) -> None:
    xla.register_hlo_module_transformation(
        functools.partial(number_sites, on_cpu=platform == "cpu"),
        name=f"jax_uccl_ep_number_sites_{platform}",
        stage=stage,
        platforms=platform,
    )
