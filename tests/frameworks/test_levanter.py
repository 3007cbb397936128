"""Unmodified Levanter trains to its own losses, with the override and with the adapter.

These need the packages in requirements-levanter.txt, which says how to install them.
"""

import importlib.metadata
import importlib.util

import pytest
from support import ROOT, python, require, run_script

from jax_uccl_ep.adapters import levanter as adapter

SCRIPTS = ROOT / "tests" / "frameworks" / "scripts"
LOSSES = SCRIPTS / "levanter_losses.py"


@pytest.fixture
def _levanter():
    found = importlib.util.find_spec("levanter")
    require(found, "needs Levanter: see tests/frameworks/requirements-levanter.txt")


needs_levanter = pytest.mark.usefixtures("_levanter")


@needs_levanter
@pytest.mark.slow
def test_the_block_with_skew_padding_and_refusals():
    run_script(SCRIPTS / "levanter_block.py")


@needs_levanter
@pytest.mark.slow
def test_training_on_the_expert_axis_alone():
    run_script(LOSSES, 1, 1, 2, "auto", JAX_NUM_CPU_DEVICES="4")


@needs_levanter
def test_training_beside_fsdp_and_tensor_axes():
    run_script(LOSSES, 2, 2, 1, "auto", JAX_NUM_CPU_DEVICES="8")


@needs_levanter
@pytest.mark.slow
def test_training_in_two_processes_over_tcp():
    run_script("--devices", 2, LOSSES, 1, 1, 1, "tcp", processes=2)


@needs_levanter
@pytest.mark.slow
def test_install_leaves_levanter_to_start_jax():
    """Levanter calls `jax.distributed.initialize`, which fails once a backend has started."""
    code = (
        "import sys, jax; from jax_uccl_ep.adapters import levanter as adapter\n"
        "assert 'levanter' not in sys.modules\n"
        "adapter.install()\n"
        "assert not jax._src.xla_bridge.backends_are_initialized()"
    )
    assert "drop no token" in python("-c", code)


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.2.1")
    with pytest.raises(ImportError, match=r"covers marin-levanter .*, but 0\.2\.1 is installed"):
        adapter.install()
