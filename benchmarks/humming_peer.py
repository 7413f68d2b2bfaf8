"""Humming's layers, with and without dependent launch."""

import copy
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor

from humming.layer import HummingLayer
from humming.tune import get_heuristics_config, heuristics_map

from .measure import COLD_BYTES

INT4, FP8 = {"dtype": "int4", "group_size": 128}, {"dtype": "float8e4m3"}
CONFIGS = {"W4A16": (INT4, None), "W8A16": (FP8, None), "W4A8": (INT4, FP8)}  # for the weight and the input
_OVERRIDES = {}


def act_as_on_an_a100():
    """On Hopper, makes Humming use its `mma.sync` kernel, and its heuristic for the A100."""
    heuristics_map[90] = heuristics_map[80]
    _OVERRIDES["mma_type"] = "mma"


def layer(name, dense):
    made = HummingLayer(*dense.shape, *copy.deepcopy(CONFIGS[name]), torch_dtype=dense.dtype).cuda()
    made.load_from_unquantized(dense)
    made.transform()
    return made


def cold_layers(name, dense):
    return [layer(name, dense) for _ in range(int(COLD_BYTES // (dense.numel() * int(name[1]) / 8)) + 1)]


def _config(layer, rows, pdl):
    """Without an explicit one, Humming first compiles for every range of rows."""
    return json.dumps(get_heuristics_config(layer.humming_config, shape_m=rows) | {"use_pdl": pdl} | _OVERRIDES)


def caller(layers, x, pdl):
    """A function of the layer."""
    config = _config(layers[0], len(x), pdl)
    return lambda layer: layer(x, tuning_config=config, use_pdl=pdl)


def function(layer, rows, pdl):
    """A function of x."""
    return functools.partial(layer, tuning_config=_config(layer, rows, pdl), use_pdl=pdl)


def compile_all(cases, pdls=(False, True)):
    """`cases` are (layers, x). Errors are left for the checks that follow."""
    jobs = [(caller(layers, x, pdl), layers[0]) for layers, x in cases for pdl in pdls]
    jobs[0][0](jobs[0][1])  # loads its launcher, once, before the threads
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pool.map(lambda job: job[0](job[1]), jobs)
