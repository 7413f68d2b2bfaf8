"""The time and the GPU memory that `from_pretrained` takes to make a model of Llama 3 8B's shapes INT4.

Also the time that `convert` takes for Qwen3-30B-A3B's shapes.
"""

import gc
import tempfile
import threading
import time

import torch
import transformers

import pycublaslt as lt
import pycublaslt.torch as ltt
from pycublaslt.transformers import PycublasltConfig

from ..models.generate import LLAMA, MIXTURE, dense_model
from ..report import Report

DENSE_LAYER_BYTES = 2 * 4096 * 14336


def used_bytes():
    free, total = torch.cuda.mem_get_info()
    return total - free


def load_ours(folder, calibration=None):
    """With the seconds it takes, and by the driver's count the memory that it ends with and peaks at."""
    before, samples, done, start = used_bytes(), [], threading.Event(), time.perf_counter()

    def watch():
        while not done.wait(0.02 if calibration else 0.001):  # it takes the GIL from a load that runs much Python
            samples.append(used_bytes())

    threading.Thread(target=watch, daemon=True).start()
    config = PycublasltConfig(lt.PerGroupInt4(128), calibration=calibration)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", quantization_config=config)
    done.set()
    return model, time.perf_counter() - start, used_bytes() - before, max(samples) - before


def measure(report, folder, calibration):
    """Returns the seconds that loading takes, and the memory that it ends with and peaks at."""
    torch.cuda.reset_peak_memory_stats()
    ours, seconds, result, peak = load_ours(folder, calibration)
    tensors = sum(each.nbytes for each in (*ours.parameters(), *ours.buffers()))
    sizes = {"MB of its tensors": tensors, "MB at the end": result, "MB at the peak": peak}
    sizes["MB of tensors at their peak"] = torch.cuda.max_memory_allocated()
    report.rows.append(
        {"calibration": str(calibration), "seconds": seconds} | {n: s // 10**6 for n, s in sizes.items()}
    )
    del ours
    gc.collect()
    torch.cuda.empty_cache()
    return seconds, result, peak


def seconds_to_convert(config):
    model = dense_model(config)
    torch.cuda.synchronize()
    start = time.perf_counter()
    ltt.convert(model, lt.PerGroupInt4(128))
    return time.perf_counter() - start


def run():
    report = Report("Loading Llama 3 8B's shapes as INT4, with an empty cache")
    with tempfile.TemporaryDirectory() as folder:
        stock = dense_model(LLAMA)
        stock.generate(torch.ones(1, 3, dtype=torch.long, device="cuda"), max_new_tokens=2)  # starts torch's libraries
        stock.save_pretrained(folder)
        del stock
        torch.cuda.empty_cache()
        _, result, peak = measure(report, folder, None)
        seconds, calibrated, calibrated_peak = measure(report, folder, "self")
    report.target("peak over the result, in dense layers", (peak - result) / DENSE_LAYER_BYTES, at_most=2)
    report.target("calibrated: seconds", seconds, at_most=90)
    report.target("calibrated: GB above the result", (calibrated_peak - min(result, calibrated)) / 1e9, at_most=6)
    report.target("converting Qwen3-30B-A3B: seconds", seconds_to_convert(MIXTURE), at_most=30)
    return report
