import re

import pytest
from processes import ROOT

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
    for package in re.findall(r"^import (torch|transformers)", code, re.MULTILINE):
        pytest.importorskip(package)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {}
    exec(code, names)
    assert names.keys() & {"lt", "cublaslt"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
