"""`jax-uccl-ep launch` and `jax-uccl-ep bench`."""

import io
import json
import signal
import subprocess
import time
import zlib
from pathlib import Path

import jax
import pytest
from support import environment, launch, make_mesh, python, python_command, require

from jax_uccl_ep._cli.benchmarks import baselines, exchange, runtime, workloads
from jax_uccl_ep._cli.launch import _Output
from jax_uccl_ep._cli.main import main
from jax_uccl_ep._src.core.extension import native

WAITING = """
import os, sys, time, jax.experimental.multihost_utils
print("pid", os.getpid(), sys.argv[1:], end="\\n" if jax.process_index() == 0 else "")
jax.experimental.multihost_utils.sync_global_devices("printed")
if jax.process_index() == 1 and "--fail" in sys.argv:
    raise KeyError("on purpose")
time.sleep(200)
"""


def ended(pid):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if "zombie" in Path(f"/proc/{pid}/status").read_text():
                return True
        except OSError:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script.py"
    path.write_text(WAITING)
    return path


def test_one_failure_ends_every_process(script):
    output = launch(2, "--grace", 2, script, "--fail", "-n", "a b", status=1, timeout=100)
    assert "[1] KeyError: 'on purpose'" in output
    assert "process 1 failed with status 1" in output
    assert output.count("['--fail', '-n', 'a b']") == 2
    assert ended(output.partition("[0] pid ")[2].split()[0])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(script, number):
    command = python_command("-m", "jax_uccl_ep", "launch", "-n", 1, script)
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, text=True
    ) as launcher:
        pid = next(line for line in launcher.stdout if " pid " in line).split()[2]
        launcher.send_signal(number)
        assert launcher.wait(30) in (128 + number, -number)
    assert ended(pid)


def test_a_closed_pipe_ends_the_job_quietly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os\nwhile True: print('pid', os.getpid())")
    command = python_command("-m", "jax_uccl_ep", "launch", "-n", 1, script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as launcher:
        pid = next(line for line in launcher.stdout if " pid " in line).split()[2]
        launcher.stdout.close()
        assert "BrokenPipeError" not in launcher.stderr.read()
        assert launcher.wait(60) == 128 + signal.SIGPIPE
    assert ended(pid)


def test_output_with_no_newline_is_copied_in_linear_time():
    """Copying or searching all that is held at each read would take hours."""
    target = io.TextIOWrapper(io.BytesIO())
    copier = _Output(3, target)
    for data in [b"a\rb\r\n", *[b"x" * 64] * 2**19, b"\nrest", b""]:
        copier.feed(data)
    expected = b"[3] a\r[3] b\r\n[3] " + b"x" * 2**25 + b"\n[3] rest\n"
    assert zlib.crc32(target.buffer.getvalue()) == zlib.crc32(expected)


def test_commands_refuse_an_unknown_variable(monkeypatch, capsys):
    monkeypatch.setenv("JAX_UCCL_EP_TUNE_APIKEY", "a secret")
    with pytest.raises(SystemExit, match="2"):
        main(["doctor"])
    errors = capsys.readouterr().err
    assert "Did you mean JAX_UCCL_EP_TUNE_API_KEY?" in errors
    assert "a secret" not in errors


UNEDITED = """
import sys, jax, jax._src.xla_bridge
assert not jax._src.xla_bridge.backends_are_initialized() and not jax.distributed.is_initialized()
assert sys.installed and "bind" in vars(jax.lax.ragged_all_to_all_p)
group = sys.modules["jax_uccl_ep"].shared_group(jax.sharding.AbstractMesh((4,), ("expert",)))
print(__name__, sys.argv[1:], group.buffer_bytes)
sys.exit(3)
"""
WITH_AN_ADAPTER = """
import sys, jax_uccl_ep.adapters, jax_uccl_ep._cli.main as command
jax_uccl_ep.adapters.__path__.append("adapters")
sys.exit(command.main())
"""


def test_run_prepares_a_module_and_leaves_jax_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unedited.py").write_text(UNEDITED)
    Path("adapters").mkdir()
    Path("adapters/ours.py").write_text("import sys\ndef install(): sys.installed = True")
    flags = "--override-ragged-all-to-all --adapter ours --buffer-bytes 123456 -m unedited --b -m"
    output = python("-P", "-c", WITH_AN_ADAPTER, "run", *flags.split(), status=3)
    assert "__main__ ['--b', '-m'] 123456" in output.splitlines()


def test_launch_deals_out_the_gpus_that_there_are(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    script = tmp_path / "script.py"
    script.write_text(
        "from os import environ as e\n"
        "print(e['JAX_LOCAL_DEVICE_IDS'], e['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    command = ["launch", "-n", "3", "--gpus", "2", str(script)]
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "--gpus is 2, but JAX finds 0 GPU(s)" in capfd.readouterr().err
    monkeypatch.setattr("jax_uccl_ep._cli.launch._count_gpus", lambda: 2)
    assert main(command) == 0
    lines = capfd.readouterr().out.splitlines()
    assert {"[0] 0 false", "[1] 1 false", "[2] 0 false"} <= set(lines)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("launch -n 0 x.py", "expected a positive integer, got '0'"),
        ("launch -n 2 missing.py", "there is no file 'missing.py'"),
        ("run --adapter nothing -m x", "invalid choice: 'nothing'"),
        ("run --timeout soon -m x", "JAX_UCCL_EP_SHARED_TIMEOUT must be a number, got 'soon'"),
        ("launch -n 2 --transport pigeon -m x", "transport must be one of"),
        ("bench --ranks 3", "do not divide"),
        ("bench --routing real --suite moe --experts 7 --top-k 2", "do not divide"),
        ("bench --top-k 9 --experts 8", "is more than --experts"),
        ("bench --on gpu", "but JAX has 0 GPU(s)"),
        ("bench --json /no/such/folder/out.json", "cannot write"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "suites"),
    [
        ("--routing real --suite exchange fifo scaling", ["exchange", "scaling", "fifo"]),
        ("--routing uniform --suite exchange --processes --transport tcp", ["exchange"]),
        ("--routing uniform --suite exchange --on simt --ranks 1", ["exchange"]),
    ],
)
@pytest.mark.slow
def test_bench_writes_tables_and_json(tmp_path, options, suites):
    out = tmp_path / "out.json"
    small = f"--tokens 8 --hidden 64 --top-k 2 --experts 8 --repeats 1 {options}".split()
    assert "speed-up" in python("-m", "jax_uccl_ep", "bench", *small, "--json", out)
    report = json.loads(out.read_text())
    assert [table["suite"] for table in report["results"]] == suites
    assert report["setup"]["processes"] == (2 if "--processes" in options else 1)
    rows = report["results"][0]["rows"]
    for column, speed_up in rows["speed-up (x)"].items():
        best = min(rows[name][column] for name in ("all_gather", "all_to_all"))
        assert speed_up == pytest.approx(best / rows["jax_uccl_ep"][column])
    assert len(rows["speed-up (x)"]) == 4


def test_bench_refuses_to_time_a_wrong_baseline(open_group, monkeypatch):
    monkeypatch.setattr(baselines, "_weighted_sum", lambda rows, index, _: rows[index[:, 0]])
    work = workloads.make(make_mesh(expert=2), "uniform", 8, 16, 2, 8, "float32")
    with (
        jax.numpy_dtype_promotion("standard"),
        pytest.raises(RuntimeError, match="all_gather is off"),
    ):
        exchange.compare(open_group(2), work, 1, backward=False)


def test_bench_counts_work_requests(monkeypatch):
    require(not native.why_not_built(native.Service.SRD), "needs a build with EFA")
    monkeypatch.setattr(runtime, "_COMMANDS", 10_000)
    rows = runtime.posting(2).rows
    assert list(rows) == ["efa", "verbs"]
    assert all(0 < row["lowest"] <= row["million_commands_per_s"] for row in rows.values())
