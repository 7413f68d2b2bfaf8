import functools
import os
import shutil

import pytest

import pycublaslt as lt
from pycublaslt.runtime import compiler, devices
from tests.support.backends import Cuda, Host, lacks_what_is_asked, told

if "PYTEST_XDIST_WORKER" in os.environ:  # or each worker's torch would start a thread on every core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or the collector could free an earlier test's graph in the middle of a capture, which spoils that capture.
os.environ["TORCH_CUDAGRAPH_GC"] = "1"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, what needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not lt.gpu_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("this test needs an NVIDIA GPU, and --require-gpu was given", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")
    needed = item.get_closest_marker("gpu") and item.get_closest_marker("needs")
    if needed and not getattr(devices.get_device(0).architecture, needed.args[0]):
        pytest.skip(f"needs a GPU that {needed.args[0].replace('_', ' ')}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except lt.UnsupportedError as error:
        if item.get_closest_marker("asks_for_fp8") and lacks_what_is_asked(error):
            pytest.skip("this GPU lacks the FP8 hardware for it, and said so")
        raise


def pytest_terminal_summary(terminalreporter):
    if not lt.gpu_available():
        terminalreporter.write_line("No GPU was found: the tests that need one did not run.")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache. Parallel workers share one, so that kernels compile once."""
    folder = tmp_path_factory.getbasetemp()
    os.environ["PYCUBLASLT_CACHE_DIR"] = str(
        (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache"
    )


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("PYCUBLASLT_CACHE_DIR", str(tmp_path / "cache"))
    lt.clear_memory_cache()
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return Host() if request.param == "cpu" else Cuda()


@pytest.fixture
def gpu():
    return Cuda()


@pytest.fixture
def eager_fp8(cache_dir, monkeypatch):
    """The rule narrows a quantized layer's activations even where the product is too small to repay it."""
    monkeypatch.setattr("pycublaslt.lowering.fp8_activations.reservation", lambda problem: None)
    yield
    lt.clear_memory_cache()


@pytest.fixture
def small_dense(monkeypatch):
    """Our own kernels take a dense weight however small it is."""
    monkeypatch.setattr("pycublaslt.routes.own_kernels.FEWEST_DENSE_ELEMENTS", 0)
    lt.clear_memory_cache()
    yield
    lt.clear_memory_cache()


@pytest.fixture
def kernel_sources(tmp_path, monkeypatch):
    """A copy of the kernels' folder, to be changed before anything is compiled."""
    monkeypatch.setattr(compiler, "SOURCE_DIR", shutil.copytree(compiler.SOURCE_DIR, tmp_path / "kernels"))
    for name in ("_sources", "source_hash"):
        monkeypatch.setattr(compiler, name, functools.cache(getattr(compiler, name).__wrapped__))
    return compiler.SOURCE_DIR


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def plan_as(gpu, monkeypatch):
    """A function that changes what the planner is told of the GPU. Kernels are still compiled for the real one."""
    lt.clear_memory_cache()
    architecture = compiler.architecture(devices.get_device(0).capability)
    monkeypatch.setattr(compiler, "architecture", lambda capability: architecture)
    yield lambda **facts: monkeypatch.setattr("pycublaslt.calls.operands.get_device", told(**facts))
    lt.clear_memory_cache()
