"""XLA's real CUDA compiler, which needs no GPU, on programs with our calls and kernels in them."""

import importlib.metadata
import os
import re
import sys
from pathlib import Path

import pytest
from support import environment, python, require

COMPILE = Path(__file__).parent / "scripts" / "compile_for_cuda.py"

# XLA runs each of these thunks without reading anything back from the GPU. Those that do wait
# include a conditional, a dynamic slice whose offset is on the GPU, and a copy to the host.
ASYNCHRONOUS = {
    *("AllReduce", "AsyncDone", "AsyncStart", "CommandBuffer", "Copy", "CublasLtMatmul"),
    *("CustomKernel", "Gemm", "Kernel", "Memset32BitValue", "Memzero", "PartitionId"),
}


class Program:
    def __init__(self, path):
        self.hlo, self.thunks = (path.with_suffix(s).read_text() for s in (".hlo", ".thunks"))
        self.calls = re.findall(r'custom_call_target="jax_uccl_ep\.([\w.]+)"', self.hlo)
        self.sites = re.findall(r'site = "([^"]*)"', self.hlo)
        # A thunk that is inside another, such as a graph, is indented.
        self.outermost = re.findall(r"^\d+: k(\w+)", self.thunks, re.MULTILINE)
        self.kinds = re.findall(r"^ *\d+: k(\w+)", self.thunks, re.MULTILINE)
        self.kernels = re.findall(r"kCustomKernel .*?\b(grouped_[a-z_]*[a-z])", self.thunks)

    def host_waits(self):
        """Lists the thunks at which the host may wait for the GPU."""
        waits = [kind for kind in self.kinds if kind not in ASYNCHRONOUS]
        # The host only counts the passes of a loop of known length, and our calls only launch.
        harmless = ["While"] * self.hlo.count('"known_trip_count"') + ["CustomCall"] * len(
            self.calls
        )
        for kind in harmless:
            waits.remove(kind)
        return waits

    def in_flight(self, start="call-start"):
        """Returns the lines between the start and the done of each of the entry's calls."""
        entry = self.hlo[self.hlo.index("\nENTRY") :]
        pattern = rf"(?=%({start}[.\d]*) = .*\n((?:.*\n)*?).*-done\(%\1\))"
        return [between for _, between in re.findall(pattern, entry)]


@pytest.fixture
def compile_for_cuda(tmp_path):
    # A folder of its own keeps the plugin from being loaded by every other test.
    folder = os.environ.get("TEST_CUDA_PLUGIN", "")
    installed = importlib.metadata.distributions(path=[folder, *sys.path])
    require(any(d.name.startswith("jax-cuda") for d in installed), "needs JAX's CUDA plugin")
    path = os.pathsep.join(filter(None, [environment()["PYTHONPATH"], folder]))

    def run(scenario, *names):
        output = python(COMPILE, tmp_path, scenario, PYTHONPATH=path)
        return output, *(Program(tmp_path / name) for name in names)

    return run


def test_handlers_are_found_sites_are_numbered_and_calls_can_be_captured(compile_for_cuda):
    output, plain, captured = compile_for_cuda("calls", "capture_False", "capture_True")
    names = ["combine", "dispatch", "gather", "spread"]
    assert "backend: GPU kernels (cuda)" in output
    assert sorted(plain.calls) == names
    assert sorted(captured.calls) == [f"graph.{name}" for name in names]
    assert plain.outermost.count("CustomCall") == 4  # Calls that overlap nothing change no stream.
    assert captured.outermost == ["CommandBuffer"]
    for program in (plain, captured):
        numbers = [f"{'jit_loss':.<40}{n:08}" for n in range(4)]
        assert sorted(site[:48] for site in program.sites) == numbers
        assert all("compile_for_cuda.py:" in site for site in program.sites)


def test_a_ragged_all_to_all_writes_in_place_and_the_host_never_waits(compile_for_cuda):
    _, program, beside = compile_for_cuda("ragged", "ragged", "beside")
    assert program.calls == ["ragged_all_to_all"] * 3  # The offsets, the rows and their gradient.
    assert program.hlo.count("output_to_operand_aliasing={{1}: (2, {})}") == 3
    assert program.host_waits() == []
    (during_the_gather,) = beside.in_flight("all-gather-start")
    assert "jax_uccl_ep" not in during_the_gather


def test_calls_overlap_compute_but_never_each_other(compile_for_cuda):
    _, microbatches, crowd = compile_for_cuda("overlap", "microbatches", "crowd")
    # Each microbatch's experts hide a call of the other, which is on the stream that NCCL uses.
    assert sum("dot_general" in between for between in microbatches.in_flight()) == 2
    assert set(re.findall(r"stream=(\S+),", microbatches.thunks)) == {"communication_stream[0]"}
    # Even with several streams and several collectives in flight, no call runs beside another.
    assert crowd.in_flight()
    for between in crowd.in_flight():
        assert not re.search(r"%call-start| call\(| while\(|jax_uccl_ep\.", between)
    for program, count in ((microbatches, 4), (crowd, 8)):
        assert sorted(int(site[40:48]) for site in program.sites) == list(range(count))


def test_the_host_never_waits_for_grouped_matmul_or_its_gradients(compile_for_cuda):
    output, kernels, loop = compile_for_cuda("training", "kernels", "loop")
    assert sorted(kernels.kernels) == ["grouped_matmul", "grouped_matmul", "grouped_outer"]
    assert kernels.kinds == ["CustomKernel"] * 3
    assert loop.kinds.count("While") == 3
    assert kernels.host_waits() == loop.host_waits() == []
    assert output.count("slower loop") == 1


def test_the_host_never_waits_in_a_decode_step_which_is_one_graph(compile_for_cuda):
    _, default, captured, rounds = compile_for_cuda("decode", "default", "captured", "rounds")
    assert default.host_waits() == captured.host_waits() == []
    assert default.kernels == captured.kernels == ["grouped_gate_up", "grouped_down"]
    assert captured.outermost == ["CommandBuffer"]
    assert rounds.host_waits() == ["While", "While"]
