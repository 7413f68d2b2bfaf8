"""What users stored with release 2f9cf38. Run under that release, this wrote tests/data/released-v1."""

import json
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np

import pycublaslt as lt

FOLDER = Path(__file__).parents[1] / "data/released-v1"


def ramp(*shape, dtype="fp32"):
    return (np.arange(np.prod(shape)).reshape(shape) % 7 / 4 - 0.5).astype(lt.dtype(dtype).numpy)


def plan_everything(tune):
    """A problem for each part of the cache's key."""
    x, w, one = ramp(20, 256, dtype="bf16"), ramp(48, 256, dtype="bf16"), np.ones(1, "f4")
    x8, w8 = (ramp(*each.shape, dtype="fp8_e4m3") for each in (x, w))
    for policy in (lt.PerGroupInt4(64, symmetric=False), lt.PerChannelFp8(), lt.PerGroupFp4()):
        weight = lt.quantize(w, policy)
        lt.plan_matmul(x, weight.T, tune=tune)
        lt.plan_matmul(x[:5, :48], weight, tune=tune)
        lt.plan_matmul(ramp(3, 40, 256, dtype="bf16")[:, :35], weight.T, precision="fp8", tune=tune)
    lt.plan_matmul(x[0], lt.quantize(w[:1] * 1e4, lt.PerGroupInt4()).T, tune=tune)
    lt.plan_matmul(x, w.T, bias=w[:, 0], c=ramp(48), residual=ramp(20, 48), activation="silu", tune=tune)
    lt.plan_matmul(x8, w8.T, a_scale=ramp(20, 2), b_scale=ramp(2, 1), workspace_limit=0, tune=tune)
    lt.plan_matmul(x8, w8.T, out_scale=one, amax_out=one.copy(), out_dtype="fp8_e4m3", tune=tune)
    for precision in (None, lt.AMPConfig("fp8", fast_accumulation=True)):
        up = lt.Linear(w, ramp(48), activation="gelu", precision=precision)
        for accumulate in (None, "fp32"):
            mlp = lt.MLP(up, lt.Linear(w.T, precision=precision))
            mlp.build(rows=[20], tune=tune, train=True, accumulate=accumulate)


def objects():
    up = lt.Linear(ramp(6, 4), ramp(6), activation="gelu", precision="tf32", name="up")
    given = lt.Linear(ramp(4, 6), tune=lt.Linear(ramp(4, 6)).plan(3).choice)
    return {
        "policies": [lt.PerGroupInt4(64, False), lt.PerChannelFp8(), lt.QuantPolicy("int8", 32), lt.NoWeightQuant()],
        "plain": [lt.AMPConfig("fp8", True), lt.Precision.BF16, lt.DType.FP16, lt.Spec((2, 3), "bf16", device="cpu")],
        "layers": [up, given, lt.MatmulBiasGelu(ramp(4, 6)), lt.MLP(up, given).build(rows=[3], tune="heuristic")],
        "scaler": lt.LossScaler(8.0, device="cpu"),
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(objects(), protocol=4))
    with tempfile.TemporaryDirectory() as os.environ["PYCUBLASLT_CACHE_DIR"]:
        plan_everything("measure")
        files = {path.name: path.read_text() for path in sorted(lt.cache_dir().glob("plans/*"))}
    (FOLDER / "plans.json").write_text(json.dumps(files, indent=0) + "\n")
