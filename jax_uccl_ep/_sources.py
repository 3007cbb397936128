"""Finds the line of the user's code that each call of a compiled program came from.

It comes from XLA's metadata. As an attribute of the call it would be part of the compilation
cache's key, and any edit of the file would miss the cache.
"""

import os

from jax.extend import source_info_util

from jax_uccl_ep._call_graph import COMPUTATIONS, INSTRUCTIONS
from jax_uccl_ep._protobuf import integer, parts

# Field numbers in XLA's hlo.proto and xla_data.proto. Tables are numbered from 1.
_INDEX, _FILES, _LOCATIONS, _FRAMES = 17, 1, 3, 4
_METADATA, _FRAME, _LOCATION, _FILE, _LINE = 7, 15, 1, 1, 3

source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


def sources(module: bytes, mark: bytes) -> dict[range, bytes]:
    """The file and line, if known, by the bytes of each instruction that has `mark` in it."""
    whole = range(len(module))
    index = next(iter(parts(module, whole, _INDEX)), range(0))
    files, locations, frames = (parts(module, index, f) for f in (_FILES, _LOCATIONS, _FRAMES))

    def marked(span: range, field: int) -> list[range]:
        return [p for p in parts(module, span, field) if module.find(mark, p.start, p.stop) >= 0]

    found = {}
    for computation in marked(whole, COMPUTATIONS):
        for instruction in marked(computation, INSTRUCTIONS):
            for metadata in parts(module, instruction, _METADATA):
                if not 0 < (frame := integer(module, metadata, _FRAME)) <= len(frames):
                    continue
                location = locations[integer(module, frames[frame - 1], _LOCATION) - 1]
                file = files[integer(module, location, _FILE) - 1]
                line = integer(module, location, _LINE)
                found[instruction] = b"%s:%d" % (module[file.start : file.stop], line)
    return found
