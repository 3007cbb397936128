"""Unmodified MaxText gives its dense path's results, with the override and with the adapter.

Each test has processes of its own, because MaxText changes JAX's settings and uses every device.
"""

import importlib.util

import pytest
from support import ROOT, require, run_script

SCRIPTS = ROOT / "tests" / "frameworks" / "scripts"
TRAINING = SCRIPTS / "maxtext_training.py"
ONE_LAYER = "base_num_decoder_layers=1"
BESIDE = ("ici_fsdp_parallelism=2", "ici_tensor_parallelism=2")


@pytest.fixture(autouse=True)
def _maxtext():
    reason = "needs the packages of tests/frameworks/requirements-maxtext.txt"
    require(importlib.util.find_spec("maxtext"), reason)


def train(*options):
    run_script(TRAINING, "auto", ONE_LAYER, *options, JAX_NUM_CPU_DEVICES="8")


def train_over_tcp(devices, *options):
    run_script("--devices", devices, TRAINING, "tcp", ONE_LAYER, *options, processes=2)


def compare_blocks(*cases):
    run_script(SCRIPTS / "maxtext_block.py", *cases, JAX_NUM_CPU_DEVICES="4")


def test_training_beside_fsdp_and_tensor_axes():
    train(*BESIDE)


def test_training_in_two_processes_over_tcp():
    train_over_tcp(2)


def test_the_block_and_its_refusals():
    compare_blocks("deepseek", "gpt_oss", "remat_names", "refusals")


@pytest.mark.slow
def test_training_on_the_expert_axis_alone():
    train()


@pytest.mark.slow
def test_training_over_tcp_beside_fsdp_and_tensor_axes():
    train_over_tcp(4, *BESIDE)


@pytest.mark.slow
def test_the_block_in_every_case():
    compare_blocks()
