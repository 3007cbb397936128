"""The code in the docs runs and prints what they say, and the source that they name exists."""

import doctest
import re

import jax
import jax.numpy as jnp
import pytest
from support import ROOT, launch, python

import jax_uccl_ep as ep

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
FOLDERS = ".ci|.github|benchmarks|docs|examples|fuzz|jax_uccl_ep|proxy|tests|tools|xla_ffi"
SOURCE_PATH = rf"`((?:{FOLDERS})/[\w./-]*)`"

in_a_checkout = pytest.mark.skipif(not (ROOT / "xla_ffi").is_dir(), reason="needs the sources")


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def promised_lines(code):
    return re.findall(r"print\(.*\)  # (.*)", code)


SNIPPETS = {
    f"{page.name}-{i}": code
    for page in PAGES
    if page != TUTORIAL
    for i, code in enumerate(code_blocks(page))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name):
    """Each snippet must wait for its programs, or a slow machine warns of them at the exit."""
    (promised,) = promised_lines(SNIPPETS[name])
    assert python("-c", SNIPPETS[name]).splitlines()[-1] == promised


def assert_prints_in_order(output, lines):
    """Log messages may come between the lines."""
    assert [line for line in output.splitlines() if line in lines] == lines, output


@pytest.mark.slow
def test_tutorial_in_one_process():
    code = "\n".join(code_blocks(TUTORIAL))
    assert_prints_in_order(python("-c", code, JAX_NUM_CPU_DEVICES="2"), promised_lines(code))


def test_tutorial_in_two_processes_over_tcp(tmp_path):
    direct, tcp = 'ep.Group(mesh, "expert")', 'ep.Group(mesh, "expert", transport="tcp")'
    code = "\n".join(code_blocks(TUTORIAL))
    assert direct in code
    (tmp_path / "tutorial.py").write_text(code.replace(direct, tcp))
    output = launch(2, tmp_path / "tutorial.py")
    for process in range(2):
        assert_prints_in_order(output, [f"[{process}] {line}" for line in promised_lines(code)])


@pytest.mark.parametrize(
    "documented", [ep.Group, ep.shared_group, ep.dispatch, ep.moe, ep.routers.Softmax]
)
def test_docstring(documented):
    names = {"jax": jax, "jnp": jnp, **vars(ep)}
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, "docstring", None, None)
    results = doctest.DocTestRunner().run(test)
    assert results.failed == 0 < results.attempted


def test_the_sources_run_from_the_root_beside_an_installed_copy(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert python("-m", "jax_uccl_ep", "--version").split()[-1] == ep.__version__


def all_prose():
    text = "\n".join(page.read_text() for page in [*PAGES, ROOT / "CONTRIBUTING.md"])
    return text.replace("`jax_uccl_ep/tuned`", "")  # That is a folder in the user's home.


@in_a_checkout
def test_the_paths_in_the_docs_exist():
    paths = set(re.findall(SOURCE_PATH, all_prose()))
    assert paths
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


@in_a_checkout
def test_a_name_is_in_the_file_that_the_docs_give():
    places = re.findall(r"`([\w:]+)`\s+in\s+" + SOURCE_PATH, all_prose())
    assert places
    missing = [
        (name, path)
        for name, path in places
        if not set(name.split("::")) <= set(re.findall(r"\w+", (ROOT / path).read_text()))
    ]
    assert missing == []


@in_a_checkout
def test_the_links_outside_the_manual_lead_somewhere():
    """MkDocs checks those inside it."""
    pages = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
    text = "\n".join(page.read_text() for page in pages)
    targets = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []
