"""What the compilers made of the GPU kernels, in the libraries that were installed."""

import re

import disassembly
import pytest
from support import ROOT, require

from jax_uccl_ep._src.kernels import devices
from jax_uccl_ep.tune.instrument.row_loops import RowLoops

MOVERS = ("Scatterer", "Gatherer", "Ragged")

# How each target spells what is looked for. A release and an acquire are a sequence.
NVIDIA = {
    "spill": r"(LDL|STL)\b",
    "wide load": r"LDG\.E\.128",
    "wide store": r"STG\.E\.128",
    "store": r"STG?\.",
    "load": r"LDG?\..*STRONG",
    "system release": [r"MEMBAR\.\w+\.SYS", r"STG?\.E.*\.STRONG\.SYS"],
    "system acquire": [r"LDG?\.E.*\.STRONG\.SYS"],
}
CDNA2 = {
    "spill": r"scratch_|buffer_(load|store)|s_swappc",  # A call saves registers too.
    "wide load": r"global_load_dwordx4",
    "wide store": r"global_store_dwordx4",
    "store": r"(flat|global)_store",
    "load": r"(flat|global)_load.*(glc|sc1)",
    "system release": [r"buffer_wbl2", r"(flat|global)_store"],
    "system acquire": [r"(flat|global)_load.* glc", r"buffer_invl2"],
}
CDNA3 = CDNA2 | {
    "system release": [r"buffer_wbl2 sc0 sc1", r"(flat|global)_store.* sc0 sc1"],
    "system acquire": [r"(flat|global)_load.* sc0 sc1", r"buffer_inv sc0 sc1"],
}
TARGETS = {
    **dict.fromkeys(["sm_80", "sm_90", "sm_100"], ("cuda", NVIDIA)),
    "gfx90a": ("rocm", CDNA2),
    **dict.fromkeys(["gfx942", "gfx950"], ("rocm", CDNA3)),
}


class Code:
    def __init__(self, target, binary, spelling):
        self.target, self.binary, self.spelling = target, binary, spelling

    def count(self, kind, kernel, file, source):
        """How often that line has the instruction, or takes part in the sequence of them."""
        patterns = self.spelling[kind]
        patterns = [patterns] if isinstance(patterns, str) else patterns
        # A release ends in its store. Its fence may be put down to a line before.
        back = len(patterns) - 1 if "release" in kind else 0
        code = self.binary.instructions[kernel]
        return sum(
            all(re.match(p, i.text) for p, i in zip(patterns, code[n - back :], strict=False))
            for n in self.binary.at(kernel, file, source)
        )


@pytest.fixture(scope="module", params=TARGETS)
def code(request):
    vendor, spelling = TARGETS[request.param]
    library = devices.library(vendor)
    require(library.exists(), f"this build has no {vendor} kernels")
    return Code(request.param, disassembly.Binary(library, request.param), spelling)


def test_nothing_spills_to_memory(code):
    stacks = {name: kernel.stack_bytes for name, kernel in code.binary.kernels.items()}
    assert stacks == dict.fromkeys(disassembly.KERNELS, 0)
    for instructions in code.binary.instructions.values():
        assert instructions
        assert [i for i in instructions if re.match(code.spelling["spill"], i.text)] == []


def test_rows_move_128_bits_at_a_time_with_several_loads_in_flight(code):
    formats = 3
    for kernel, file, source, loads, stores in [
        ("Scatterer", "tunable/expand.h", "copy_in_pieces<kWide, kCopiedPieces>(", 8, 8),
        ("Scatterer", "fp8.h", "return copy_fp8_row(", 8, 8),
        ("Scatterer", "fp8.h", "values[g].read(", 8 * formats, 0),
        ("Scatterer", "fp8.h", "octets[g].write(", 0, 4 * formats),
        ("Scatterer", "tunable/combine.h", "parts[r].read(", 8 * formats, 0),
        ("Scatterer", "tunable/combine.h", "rounded.write(", 0, 8 * formats),
        ("Gatherer", "tunable/combine.h", "parts[r].read(", 2 * 8 * formats, 0),
        ("Gatherer", "tunable/combine.h", "rounded.write(", 0, 8 * formats),
        ("Ragged", "ragged.h", "copy_in_pieces<kWide, 8>(", 8, 8),
        # In a wave of 64 threads, a dot product's order leaves 16-bit types 64 bits for each.
        ("Scatterer", "rows.h", "x.read(", 4 * (formats - 2), 0),
    ]:
        assert code.count("wide load", kernel, file, source) >= loads, source
        assert code.count("wide store", kernel, file, source) >= stores, source


def test_32_values_are_quantised_in_at_most_300_instructions_where_the_hardware_converts(code):
    if code.spelling is not NVIDIA:
        pytest.skip("only NVIDIA's instructions are counted")
    scatter = code.binary.kernels["Scatterer"]
    converts = any("E4M3" in instruction.text for instruction in scatter.instructions)
    assert converts == (code.target != "sm_80")
    # Each value is unpacked, and takes two multiplications and half a conversion.
    count = RowLoops(scatter, ROOT).quantise().per_32_values()
    assert 32 * 3.5 < count <= (300 if converts else 600)


@pytest.mark.parametrize("kernel", MOVERS)
def test_counters_and_commands_are_published_and_read_at_system_scope(code, kernel):
    for line in [("ring.h", "(ring.counter, count)"), ("fifo.h", ".control, packed.control)")]:
        assert code.count("system release", kernel, *line) == code.count("store", kernel, *line) > 0
    for line in [
        ("ring.h", "<Scope::kSystem>(limit)"),
        ("block.h", "return load_acquire"),
        ("fifo.h", "(fifo.tail)"),
    ]:
        assert code.count("system acquire", kernel, *line) == code.count("load", kernel, *line) > 0


def test_the_check_tells_the_scopes_apart(code):
    release = ("Gatherer", "block.h", "store_release<Scope::kDevice>")
    acquire = ("Gatherer", "fifo.h", "load_acquire<Scope::kDevice>")
    assert code.count("system release", *release) == 0 < code.count("store", *release)
    assert code.count("system acquire", *acquire) == 0 < code.count("load", *acquire)
