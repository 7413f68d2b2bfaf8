"""The direction of imports, and what it takes to add a stage, a route or a code type."""

import ast
import re
import shutil
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import policies, routes
from pycublaslt.planning.keys import key_for
from pycublaslt.problem.problem import Problem
from pycublaslt.routes.reference import Reference
from tests.support.oracle import Expected, random
from tests.support.processes import ROOT, python
from tests.support.weights import check, one_of_each


def test_imports_point_up_the_table_of_modules():
    page = (ROOT / "docs/architecture.md").read_text().partition("| Module | Job |")[2].partition("\n\n")[0]
    order = [name for row in page.splitlines()[2:] for name in re.findall(r"`(\w+)/?`", row.split("|")[1])]
    for path in (ROOT / "pycublaslt").rglob("*.py"):
        place = path.relative_to(ROOT / "pycublaslt").with_suffix("").parts
        if place[0].startswith("__"):
            continue
        allowed = {*order[: order.index(place[0]) + 1], *["__version__"] * (place[0] == "cli")}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(place):
                targets = {node.module.split(".")[0]} if node.module else {alias.name for alias in node.names}
                assert targets <= allowed, f"{path}:{node.lineno}"
            elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                assert "pycublaslt" not in ast.unparse(node), f"{path}:{node.lineno}"


def test_the_private_names_of_torch_are_in_one_file():
    private = re.compile(r"torch(\.\w+)*\._(?!_|check\b)|\b_C\b")
    users = [path.name for path in (ROOT / "pycublaslt").rglob("*.py") if private.search(path.read_text())]
    assert users == ["torch_private.py"]


def test_the_private_names_of_transformers_are_in_one_file():
    private = re.compile(r"core_model_loading|conversion_mapping|MAPPING_NAMES|\b_(\w*_)?hf_|_keys_to_|\._attn_")
    sources = {path.name: path.read_text() for path in (ROOT / "pycublaslt").rglob("*.py")}
    assert [name for name, text in sources.items() if private.search(text)] == ["transformers_private.py"]


@pytest.mark.parametrize(
    ("row", "before"),
    [
        ('Stage("mix", (Role("mix", "-k", Form.VECTOR),), mix.scale, mix.Mix, before_product=True)', "scale"),
        ('Stage("mix", (Role("mix", "-n", Form.VECTOR),), mix.scale, mix.Mix)', "activation"),
        ('Stage("mix", (Role("mix", "-n", Form.VECTOR),), mix.add_pairs, mix.Mix, columns_per_result=2)', "residual"),
    ],
    ids=["before the product", "after it", "halving the columns"],
)
def test_a_stage_is_one_file_one_kernel_and_one_row(backend, tmp_path, row, before):
    for folder in ("pycublaslt", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    sample, table = ROOT / "tests/data/new-stage", tmp_path / "pycublaslt/problem/table.py"
    shutil.copy(sample / "mix.py", tmp_path / "pycublaslt/steps")
    shutil.copy(sample / "mix.cu", tmp_path / "kernels/steps")
    text = re.sub(rf'(?=Stage\(\s*"{before}")', f"{row},\n    ", table.read_text())
    table.write_text(text.replace("import epilogue", "import epilogue, mix"))
    script = shutil.copy(sample / "use.py", tmp_path)  # beside the copy, which it then imports
    routes = python(script, backend.device, before).splitlines()
    assert routes == (["cublaslt", "decode", "empty", backend.prefill] if backend.device == "cuda" else ["reference"])


def test_a_new_field_of_a_problem_enters_its_key_once_it_is_off_its_default():
    problem = lt.plan_matmul(random((5, 8)), random((8, 3)))._problem
    wider = type("Wider", (namedtuple("Fields", [*problem._fields, "added"]),), dict(vars(Problem)))
    wider._field_defaults = Problem._field_defaults | {"added": 0}
    assert key_for(wider(*problem, 0)) == key_for(problem)
    assert key_for(wider(*problem, 3)) == key_for(problem) | {"added": 3}


def test_an_unknown_keyword_is_refused():
    x = random((4, 4))
    for call in (lt.matmul, lt.plan_matmul, lt.plan_matmul(x, x).execute, lt.plan_matmul(x, x).bind):
        for name in ("bais", "saved"):
            with pytest.raises(TypeError, match=f"^{name} is an unexpected keyword"):
                call(x, x, **{name: None})


def test_a_route_is_one_class_and_one_row(cache_dir, monkeypatch):
    class Other(Reference):
        name, accepts = "other", "host arrays"

    monkeypatch.setitem(routes.ROUTES, "other", Other())
    a, b = random((5, 8)), random((8, 3))
    plan = lt.plan_matmul(a, b, tune="measure")
    assert "of 2 timed" in plan.describe() and lt.registered_routes()["other"] == "host arrays"
    other = lt.plan_matmul(a, b, tune=plan.candidates()[1])
    assert other.route == "other"
    Expected(a, b).check(other.execute(a, b))


E3M4 = """
struct Code : CodeDefaults {
  static constexpr float LARGEST = 15.5f;
  static DEVICE bool is_finite(u32 code) { return (code & 0x70) != 0x70; }
  static DEVICE float value(u32 code, u32) {
    return float(__ushort_as_half((code & 0x80) << 8 | (code & 0x7f) << 6)) * 0x1p12f;
  }
  static DEVICE u32 encode(float steps, float) {
    const u32 bits = __float_as_uint(min(abs(steps), LARGEST) * 0x1p-124f);
    return (bits + 0x3ffff + (bits >> 19 & 1)) >> 19 | __float_as_uint(steps) >> 31 << 7;
  }
#ifdef FP16
  static constexpr float GAIN = FP16 ? 0x1p12f : 1;
  static DEVICE u32 pair(u32 word, u32 i, u32) {
    const u32 bytes = word >> i / 2 * 8;
    return rebiased<3>(bytes << 8 & SIGNS | (bytes & 0x007f007f) << (FP16 ? 6 : 3));
  }
#endif
};
"""


@pytest.fixture
def e3m4(kernel_sources, monkeypatch):
    (kernel_sources / "weights/codes_e3m4.cuh").write_text(E3M4)
    code = policies.Code("codes_e3m4", 8, 15.5, float_type=ml_dtypes.float8_e3m4, takes_fp8=False)
    monkeypatch.setitem(policies.CODES, "fp8_e3m4", code)
    return lt.QuantPolicy("fp8_e3m4", 64)


def test_a_code_type_is_one_header_and_one_row(backend, e3m4, tmp_path):
    dense = random((72, 200), "bf16", scale=0.1)
    lt.save_checkpoint({"a": lt.Linear(lt.quantize(backend.put(dense), e3m4))}, tmp_path / "saved")
    weight = lt.load_checkpoint(tmp_path / "saved", backend.device)["a"].weight
    codes, scales = map(backend.get, weight.unpack()[1:3])
    values = codes.view(ml_dtypes.float8_e3m4).astype("f8") * scales.astype("f8").repeat(64, axis=1)[:, :200]
    assert np.array_equal(codes, lt.quantize(dense, e3m4).unpack().codes)
    assert (abs(values - dense) <= abs(values) / 32 + 1e-3).all()
    found = check(backend, weight, values, random((20, 200), "bf16"), one_of_each)
    assert set(found) == (
        {backend.prefill, *backend.decodes, "cublaslt"} if backend.device == "cuda" else {"reference"}
    )
