"""Unmodified MaxText gives its dense path's results, with the override and with the adapter.

Each test has processes of its own, because MaxText changes JAX's settings and uses every device.
"""

import importlib.util

import pytest
from support import ROOT, require, run_script

SCRIPTS = ROOT / "tests" / "frameworks" / "scripts"
ONE_LAYER = "base_num_decoder_layers=1"
BESIDE = ("ici_fsdp_parallelism=2", "ici_tensor_parallelism=2")


@pytest.fixture(autouse=True)
def _maxtext():
    reason = "needs the packages of tests/frameworks/requirements-maxtext.txt"
    require(importlib.util.find_spec("maxtext"), reason)


def train(*options):
    script = SCRIPTS / "maxtext_training.py"
    run_script(script, "auto", ONE_LAYER, *options, JAX_NUM_CPU_DEVICES="8")


def compare_blocks(*cases):
    run_script(SCRIPTS / "maxtext_block.py", *cases, JAX_NUM_CPU_DEVICES="4")


def test_training_beside_fsdp_and_tensor_axes():
    train(*BESIDE)


def test_the_block_and_its_refusals():
    compare_blocks("deepseek", "gpt_oss", "remat_names", "refusals")


@pytest.mark.slow
def test_training_on_the_expert_axis_alone():
    train()


@pytest.mark.slow
def test_training_in_two_processes_over_tcp():
    script = SCRIPTS / "maxtext_training.py"
    run_script("--devices", 4, script, "tcp", ONE_LAYER, *BESIDE, processes=2)


@pytest.mark.slow
def test_the_block_in_every_case():
    compare_blocks()
