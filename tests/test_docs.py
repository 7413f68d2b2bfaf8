import re

import pytest

from pycublaslt.cli.arguments import make_parser
from tests.support.processes import ROOT
from tests.support.published import skip_unless_on_the_hub

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_NAME = re.compile(r'^name = "(.+/.+)"', re.MULTILINE)


def marks_for(code):
    needs = {"gpu": "import cupy" in code, "hub": HUB_NAME.search(code)}
    return [getattr(pytest.mark, name) for name, is_needed in needs.items() if is_needed]


BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{index}", marks=marks_for(code))
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", BLOCKS)
@pytest.mark.asks_for_fp8
def test_a_code_block_runs_and_uses_the_package(code, monkeypatch):
    if "import binding" in code:
        pytest.importorskip("cuda.pathfinder", reason="needs the cu12 or cu13 extra")
    for package in re.findall(r"^(?:import|from) (torch|transformers)", code, re.MULTILINE):
        pytest.importorskip(package)
    for name in HUB_NAME.findall(code):
        skip_unless_on_the_hub(name)
    if 'calibration="self"' in code:  # the whole sample would take a CPU many minutes
        monkeypatch.setattr("pycublaslt.torch.calibration.samples.LENGTH", 32)
        monkeypatch.setattr("pycublaslt.torch.calibration.samples.SAMPLED_TOKENS", {"cpu": 256, "cuda": 256})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = {}
    exec(code, names)
    assert names.keys() & {"lt", "cublaslt"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (target or page.name)).read_text(errors="replace"), re.MULTILINE
        )
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("module", ["pycublaslt", "pycublaslt.torch", "pycublaslt.transformers"])
def test_the_api_page_has_every_public_name(module):
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(pytest.importorskip(module).__all__) <= words


def test_the_command_lines_examples_parse():
    lines = re.findall(r"^pycublaslt (.*)", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert lines and all(callable(make_parser().parse_args(line.split()).command) for line in lines)
