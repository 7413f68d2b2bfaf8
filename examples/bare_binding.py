"""A linear layer with a bias, on cuBLASLt's own calls."""

import sys

from common import ON_GPU, layer_data, report, to_device

from pycublaslt import binding as cublaslt

if not ON_GPU:
    sys.exit("The binding runs only on a GPU, and none was found.")
import cupy

*arrays, reference = layer_data()
x, weight, bias = (to_device(array, "bf16") for array in arrays)
(m, k), n = x.shape, len(weight)
y, workspace = cupy.empty((m, n), x.dtype), cupy.empty(32 << 20, "uint8")

# A row-major array is its transpose in column-major, so this computes y.T = weight @ x.T.
desc = cublaslt.MatmulDesc(cublaslt.ComputeType.COMPUTE_32F, "fp32", transa=cublaslt.Operation.T)
desc.epilogue, desc.bias_pointer = cublaslt.Epilogue.BIAS, bias
w_layout, x_layout, y_layout = (cublaslt.MatrixLayout("bf16", *shape) for shape in ((k, n), (k, m), (n, m)))

with cublaslt.Handle() as handle:
    preference = cublaslt.Preference(max_workspace_bytes=workspace.nbytes)
    algo = handle.heuristics(desc, w_layout, x_layout, y_layout, y_layout, preference)[0].algo

    def run():
        handle.matmul(desc, 1.0, weight, w_layout, x, x_layout, 0.0, y, y_layout, y, y_layout, algo, workspace)
        return y

    report("bare binding", run, reference, limit=5e-3)
