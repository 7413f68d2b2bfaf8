import re

import pytest

import pycublaslt as lt
from pycublaslt.cli.arguments import make_parser
from tests.support.processes import ROOT
from tests.support.public_api import recorded
from tests.support.published import skip_unless_on_the_hub

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.gpu] * ("import cupy" in code))
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", BLOCKS)
def test_a_code_block_runs_and_uses_the_package(code, monkeypatch):
    if "import binding" in code:
        pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    for package in re.findall(r"^(?:import|from) (torch|transformers)", code, re.MULTILINE):
        pytest.importorskip(package)
    for name in re.findall(r'^name = "(.+/.+)"', code, re.MULTILINE):
        skip_unless_on_the_hub(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {}
    exec(code, names)
    assert names.keys() & {"lt", "cublaslt"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    names = [*recorded("pycublaslt.torch"), *recorded("pycublaslt.transformers")]
    public = {name.split(".")[-1] for name in names if name.count(".") == 2} | set(lt.__all__)
    assert public <= words


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    table = (ROOT / "docs/testing.md").read_text().partition("## Pitfalls")[2]
    names = re.findall(r"`([a-z0-9]+(?:_[a-z0-9]+)+)`", table)
    assert len(names) > 25 and not [name for name in names if f"def test_{name}(" not in sources]


def test_the_command_lines_examples_parse():
    lines = re.findall(r"^pycublaslt (.*)", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert lines and all(callable(make_parser().parse_args(line.split()).command) for line in lines)
