"""Too little memory, too few descriptors and files that change are each named for what they are."""

import os
import time

import numpy as np
import pytest

import pycublaslt as lt
from pycublaslt.calls import overlap
from pycublaslt.views import View
from tests.support.oracle import random
from tests.support.processes import python, start
from tests.support.published import write

LIMIT_MEMORY = """
import resource, sys, numpy as np, pycublaslt as lt, safetensors
def leave(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), -1))
"""
SAVE = """
layers = {"a": lt.Linear(np.ones((4096, 4096), "f4").T)}
for spare in (8, 32, 96, 160, 512):
    leave(spare)
    try:
        lt.save_checkpoint(layers, sys.argv[1])
        print("saved")
    except lt.OutOfMemoryError:
        print("refused")
"""


def test_saving_with_little_memory_saves_or_raises(tmp_path):
    outcomes = python("-c", LIMIT_MEMORY + SAVE, tmp_path).split()
    assert (len(outcomes), outcomes[0], outcomes[-1]) == (5, "refused", "saved")
    assert (lt.load_checkpoint(tmp_path, "cpu")["a"].weight == 1).all()


@pytest.mark.parametrize("spare", [16, 100])
def test_the_command_line_out_of_memory_is_one_line(spare, tmp_path):
    source = write(tmp_path / "source", {"a.weight": np.ones((4096, 4096), "f4")})
    code = f"{LIMIT_MEMORY}\nfrom pycublaslt import cli\nleave({spare})\nsys.exit(cli.main(sys.argv[1:]))"
    process = start("-c", code, "quantize", source, tmp_path / "target", "--policy", "int8", "--device", "cpu")
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and errors.count("\n") == 1 and "memory" in errors and "damaged" not in errors
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_shard_that_changes_after_it_was_opened(rewritten, tmp_path):
    shard = write(tmp_path, {"a.weight": random((512, 512))}) / "model.safetensors"
    layers, content = lt.load_checkpoint(tmp_path, "cpu"), shard.read_bytes()
    os.truncate(shard, 0)
    if rewritten:
        time.sleep(0.02)  # a file's clock is coarse
        shard.write_bytes(content[:-4] + bytes(4))
    with pytest.raises(lt.CheckpointError, match="truncated or changed"):
        layers["a"]


def test_more_shards_than_descriptors(tmp_path):
    write(tmp_path, {f"h.{index}.weight": np.full((2, 2), index, "f4") for index in range(1100)}, shards=1100)
    code = """
import resource, sys, pycublaslt as lt
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
print(*(int(layer.weight[0, 0]) for layer in lt.load_checkpoint(sys.argv[1], "cpu").values()))
"""
    assert python("-c", code, tmp_path).split() == [str(index) for index in range(1100)]


def test_many_outputs_are_checked_without_trying_every_pair():
    views = {f"array {index}": View.dense(f"array {index}", lt.DType.FP32, (4,)) for index in range(560)}
    overlaps, pointers = overlap.Overlaps(views, views, ()), {role: 16 * i for i, role in enumerate(views)}
    assert len(overlaps.suspects) <= len(views)
    overlaps.check(pointers)
    with pytest.raises(lt.ArgumentError, match="array 7.*array 300|array 300.*array 7"):
        overlaps.check(pointers | {"array 300": 16 * 7 - 4, "array 6": 1 << 20})


def test_unscaling_many_arrays(backend):
    scaler, arrays = (
        lt.LossScaler(device=backend.device),
        [backend.put(np.full(4, index, "f4")) for index in range(560)],
    )
    scale = scaler.scale.item()
    scaler.unscale(arrays)
    assert all((backend.get(array) == index / scale).all() for index, array in enumerate(arrays))
