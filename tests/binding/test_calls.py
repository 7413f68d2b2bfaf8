import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt import binding as cublaslt
from tests.support import oracle

pytestmark = pytest.mark.gpu
FLOAT32 = cublaslt.ComputeType.COMPUTE_32F


def test_heuristics_algorithms_and_matmul(gpu):
    m, n, k = 48, 64, 128
    x, w, bias = oracle.random((m, k), "bf16"), oracle.random((n, k), "bf16"), oracle.random((n,), "bf16")
    expected = oracle.Expected(x, w.T, bias=bias, alpha=0.5)
    desc = cublaslt.MatmulDesc(FLOAT32, "fp32", transa=cublaslt.Operation.T)
    desc.epilogue, desc.bias_pointer = cublaslt.Epilogue.BIAS, gpu.put(bias)
    layouts = [cublaslt.MatrixLayout("bf16", *shape) for shape in ((k, n), (k, m), (n, m), (n, m))]
    workspace, stream = gpu.cupy.empty(1 << 25, np.uint8), gpu.stream()
    types = (FLOAT32, "fp32", "bf16", "bf16", "bf16", "bf16")
    with cublaslt.Handle() as handle:
        best = handle.heuristics(desc, *layouts, cublaslt.Preference(max_workspace_bytes=1 << 25), count=8)[0]
        config = best.algo.config
        assert config["id"] in handle.algo_ids(*types)
        assert handle.algo_init(*types, config.pop("id"), **config) == best.algo
        assert handle.algo_check(desc, *layouts, best.algo).workspace_size == best.workspace_size
        present = [name for name, row in cublaslt.AlgoCaps.attributes().items() if row.since <= cublaslt.version()]
        caps = {name: getattr(best.algo.caps, name) for name in present}
        if cublaslt.version() < 130501:
            with pytest.raises(lt.UnsupportedError, match=r"ForStream needs cuBLASLt 13\.5\.1"):
                handle.heuristics(desc, *layouts, stream=stream)
        else:
            assert handle.algo_check(desc, *layouts, handle.heuristics(desc, *layouts, stream=stream)[0].algo, stream)
        assert best.algo.tile_id in caps["tile_ids"]
        assert caps["numerical_impl_flags"] & cublaslt.NumericalImplFlags.ACCUMULATOR_32F
        for algo in (cublaslt.Algo.from_bytes(bytes(best.algo)), None):
            out = gpu.put(oracle.poisoned((m, n), "bf16"))
            a, b = (gpu.put(w), layouts[0]), (gpu.put(x).data.ptr, layouts[1])
            d = (out, layouts[3])
            handle.matmul(desc, 0.5, *a, *b, 0.0, *d, *d, algo=algo, workspace=workspace, stream=stream)
            expected.check(gpu.get(out))
        with pytest.raises(lt.CublasLtError):
            handle.algo_check(desc, layouts[0], layouts[1], *[cublaslt.MatrixLayout("bf16", 8, 8)] * 2, best.algo)


def test_complex_product_with_scalars_on_the_device(gpu):
    a, b = ((oracle.random((8, 8), seed=s) + 1j * oracle.random((8, 8), seed=s + 1)) for s in (0, 2))
    kind, out = cublaslt.DataType.C_32F, gpu.put(np.zeros((8, 8), np.complex64))
    layout = cublaslt.MatrixLayout(kind, 8, 8, order=cublaslt.Order.ROW)
    on_device = [gpu.put(np.array([value], np.complex64)) for value in (2j, 0)]
    for mode, (alpha, beta) in ((cublaslt.PointerMode.HOST, (2j, 0)), (cublaslt.PointerMode.DEVICE, on_device)):
        desc = cublaslt.MatmulDesc(FLOAT32, kind, pointer_mode=mode)
        c = gpu.put(np.zeros((8, 8), np.complex64))
        with cublaslt.Handle() as handle:
            handle.matmul(desc, alpha, gpu.put(a), layout, gpu.put(b), layout, beta, c, layout, out, layout)
        np.testing.assert_allclose(gpu.get(out), 2j * a.astype(np.complex128) @ b, atol=2e-5)


def test_transform(gpu):
    a, out = oracle.random((5, 7)), gpu.put(oracle.poisoned((7, 5)))
    desc = cublaslt.TransformDesc("fp32", transa=cublaslt.Operation.T)
    layouts = cublaslt.MatrixLayout("fp32", 7, 5), cublaslt.MatrixLayout("fp32", 5, 7)
    with cublaslt.Handle() as handle:
        handle.transform(desc, 2, gpu.put(a), layouts[0], 0, None, None, out, layouts[1])
    assert np.array_equal(gpu.get(out), 2 * a.T)
