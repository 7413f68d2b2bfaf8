"""Differential fuzzing: every candidate of every route against float64, with guard bytes around each buffer.

It runs on the GPU, or without one on host arrays. A failure names its seed, which `--seed N --problems 1` runs again.
"""

import argparse
import collections
import functools
import itertools
import math
import multiprocessing
import os
import sys
import time
import traceback
from unittest import mock

import numpy as np

import pycublaslt as lt
from pycublaslt.planning import planner
from pycublaslt.planning.candidates import Candidate, compile_all, neighbours
from pycublaslt.routes import own_kernels
from pycublaslt.routes.mma.tilings import Tile
from pycublaslt.runtime.devices import get_device, using
from pycublaslt.runtime.programs import Program
from tests.fuzz.experts import experts_case
from tests.fuzz.layers import LayerCase
from tests.support.backends import GUARD_BYTE, Cuda, Host, lacks_what_is_asked, told
from tests.support.oracle import Expected
from tests.support.problems import Draw, any_problem, bare_batch, many_rows_problem, put_conjugated
from tests.support.weights import expected_on

SETTINGS = ("activation", "out_dtype", "precision", "workspace_limit")  # that only planning takes
SEARCHED_SHARE, SEARCHED_CHOICES = 0.1, 24
MOST_FAILURES = 100  # after a fault on the GPU, all that its process tries fails too


def flat(arguments):
    return [array for each in arguments for array in (each if isinstance(each, list) else [each])]


class Case:
    """One seed's problem, with its arrays in place."""

    problem = staticmethod(any_problem)

    def __init__(self, backend, seed):
        self.backend, self.generator = backend, np.random.default_rng(seed)
        self.keywords, self.misalignments, self.quantized = self.problem(seed)
        keywords, self.written = self.keywords, [name for name in ("out", "amax_out") if name in self.keywords]
        alike = [
            name for name in ("c", "residual") if name in keywords and keywords[name].shape == keywords["out"].shape
        ]
        self.in_place = (
            next((name for name in alike if keywords[name].dtype == keywords["out"].dtype), None)
            if seed % 3 == 0
            else None
        )
        self.inputs = {
            name: self.put(name)
            for name in keywords
            if name not in (*self.written, self.in_place, *["b"] * bool(self.quantized))
        }
        if self.quantized:
            policy, parts, transposed = self.quantized
            self.weight = lt.QuantizedWeight.from_codes(policy, **parts).to(backend.device)
            self.inputs["b"] = self.weight if transposed else self.weight.T
        if keywords["a"].dtype.kind == "c":
            for name in sorted(self.inputs.keys() & self.misalignments.keys()):
                if self.generator.random() < 0.4:
                    self.inputs[name] = put_conjugated(backend, keywords[name], self.misalignments[name])
        self.expectations = {}

    def put(self, name):
        return self.backend.put(self.keywords[name], self.misalignments.get(name, 0))

    def arguments(self):
        """With outputs that nothing has written yet."""
        outputs = {name: self.put(name) for name in self.written}
        return (
            self.inputs
            | outputs
            | dict.fromkeys(["out", self.in_place] if self.in_place else [], self.in_place and self.put(self.in_place))
        )

    def choices(self):
        """For some problems, also a sample of what an exhaustive search would try."""
        plan = lt.plan_matmul(**self.arguments(), tune="heuristic")
        found = plan.candidates()
        if found[0]["route"].startswith("cublaslt") and self.generator.random() < SEARCHED_SHARE:
            with using(plan._problem.device):
                further = list(neighbours(plan._problem, Candidate.from_json(found[0])))
            found += [further[index].to_json() for index in self.generator.permutation(len(further))[:SEARCHED_CHOICES]]
        compile_all(plan._problem, map(Candidate.from_json, found))
        return found

    def expected(self, choice):
        key = (choice["route"], "wide" in choice) if self.quantized else None
        if key not in self.expectations:
            keywords = {
                name: value
                for name, value in self.keywords.items()
                if name not in ("out", "amax_out", "workspace_limit")
            }
            a, b = keywords.pop("a"), keywords.pop("b")
            if "wide" in choice:
                keywords["precision"] = "bf16" if a.itemsize > 2 else None
            self.expectations[key] = (
                expected_on(choice["route"], a, b, policy=self.weight.policy, **keywords)
                if self.quantized
                else Expected(a, b, **keywords)
            )
        return self.expectations[key]

    def check(self, choice):
        backend, arguments = self.backend, self.arguments()
        plan = lt.plan_matmul(**arguments, tune=choice)
        scratch = backend.put(np.full(max(plan.scratch_bytes, 1), GUARD_BYTE, np.uint8))
        plan.execute(**{name: value for name, value in arguments.items() if name not in SETTINGS}, scratch=scratch)
        out = arguments["out"]
        out = np.stack([*map(backend.get, out)]) if isinstance(out, list) else backend.get(out)
        if out.dtype == np.int32:
            exact = self.keywords["a"].astype("f8") @ self.keywords["b"].astype("f8") + self.keywords.get("c", 0)
            assert np.array_equal(out, exact), "the integers are not exact"
        else:
            self.expected(choice).check(out)
        if "amax_out" in arguments:
            self.expected(choice).check_amax(backend.get(arguments["amax_out"]))
        for array in flat([scratch, *(arguments[name] for name in self.written)]):
            backend.assert_guards_intact(array)
            del backend.images[id(array)]

    def check_inputs(self):
        arrays = [getattr(array, "of", array) for array in flat(self.inputs.values())]
        self.backend.assert_unchanged(*(array for array in arrays if id(array) in self.backend.images))
        if self.quantized:
            assert np.array_equal(self.weight.to("cpu").unpack().codes, self.quantized[1]["codes"]), (
                "the weight was written"
            )


class ListCase(Case):
    """Some of a batch's operands are lists, whose matrices each lie between guard bytes of their own."""

    @staticmethod
    def problem(seed):
        draw = Draw(seed, 8)
        batches = [(draw.pick(1, 2, 5, 5, 9),)]
        if seed % 8 == 5:
            keywords = bare_batch(draw, batches, ("complex64", "complex128"))
            keywords |= {name: draw.pick(1.0, 0.5 - 2j) for name in ("alpha", "beta") if name in keywords}
            return *draw.laid_out(keywords, 0.3), None
        keywords = bare_batch(draw, batches)
        if draw.kind.chance(0.4):
            keywords = draw.epilogue({name: keywords[name] for name in "ab"}, keywords["out_dtype"])
        if draw.kind.chance(0.3):
            keywords["alpha"] = np.float32([keywords["alpha"]])
        return *draw.laid_out(keywords, 0.3), None

    def put(self, name):
        array, batch = self.keywords[name], self.keywords["out"].shape[:-2]
        may_be_list = name in ("a", "b", "out", "c", "residual") and array.ndim == 3 and array.shape[:1] == batch
        if not may_be_list or (name == "b" and array.size % 3 == 0):
            return super().put(name)
        return [self.backend.put(each, self.misalignments[name] * (index % 2)) for index, each in enumerate(array)]


class MmaCase(Case):
    """The `mma.sync` prefill kernel alone, on a GPU without wgmma. Seeds of one kind share a tile."""

    problem = staticmethod(many_rows_problem)

    def __init__(self, backend, seed):
        super().__init__(backend, seed)
        kind = Draw(seed, 7).kind
        slabs, warps, resident = kind.pick((2, 8, 1), (2, 4, 1), (2, 4, 2), (1, 4, 2), (1, 8, 1), (4, 4, 1))
        self.tile = Tile(slabs, warps, kind.pick(32, 48, 64, 96, 128), resident)

    def choices(self):
        with mock.patch.object(planner.Decision, "program", Program()):  # or it would compile the heuristic's tile too
            found = lt.plan_matmul(**self.arguments(), tune="heuristic").candidates()
        first = [choice for choice in found if choice["route"] == "mma prefill"][:1]
        tile = self.tile if self.tile.fits(self.weight._format, get_device(0)) else Tile(2, 4, 64)
        return [
            choice | {"settings": tile._asdict() | {"split": split}}
            for choice in first
            for split in (1, 2, 3, 5, 8, 16)
        ]

    def check(self, choice):
        smaller = told(multiprocessors=int(self.generator.choice([3, 11, 28, 108])))
        with mock.patch("pycublaslt.calls.operands.get_device", smaller):
            super().check(choice)


def steps_case(backend, seed):
    from tests.fuzz.steps import StepsCase  # which needs torch

    return StepsCase(backend, seed)


def run_seed(seed, backend=None, kind=Case):
    """The executions by route, and a line for each failure."""
    counts, failures = collections.Counter(), []

    def attempt(title, work, *arguments):
        try:
            return work(*arguments)
        except Exception as error:
            if isinstance(error, lt.UnsupportedError) and lacks_what_is_asked(error):
                counts["refused, for lack of hardware"] += 1
                return None
            failures.append(f"seed {seed}, {title}: {traceback.format_exc(limit=-1)}")

    case = attempt("setting up", kind, backend or (Cuda if lt.gpu_available() else Host)(), seed)
    for choice in (case and attempt("planning", case.choices)) or ():
        attempt(choice, case.check, choice)
        counts[choice["route"]] += 1
    if case:
        attempt("inputs", case.check_inputs)
    return counts, failures


def take_small_dense_weights():
    """Or our own kernels would leave all of these to cuBLASLt."""
    own_kernels.FEWEST_DENSE_ELEMENTS = 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--problems", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after so long")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--layers", action="store_true", help="layers with a gate or a norm, instead of products")
    kinds.add_argument("--experts", action="store_true", help="grouped products and mixtures of experts")
    kinds.add_argument("--lists", action="store_true", help="batches whose operands are lists")
    kinds.add_argument("--steps", action="store_true", help="the kernels for training, and the microscaling quantizers")
    kinds.add_argument("--mma", action="store_true", help="the mma.sync prefill kernel, on a GPU without wgmma")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 16))
    options, counts, failed = parser.parse_args(), collections.Counter(), 0
    deadline = time.monotonic() + options.seconds
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with multiprocessing.get_context("spawn").Pool(options.processes, take_small_dense_weights) as pool:
        named = {"layers": LayerCase, "experts": experts_case, "mma": MmaCase, "lists": ListCase, "steps": steps_case}
        kind = next((each for name, each in named.items() if getattr(options, name)), Case)
        run = functools.partial(run_seed, kind=kind)
        results = pool.imap_unordered(run, range(options.seed, options.seed + options.problems))
        for done, (executions, failures) in zip(itertools.count(1), results):
            counts, failed = counts + executions, failed + len(failures)
            print(*failures[:3], sep="", end="")
            is_last = done == options.problems or time.monotonic() > deadline or failed > MOST_FAILURES
            if done % 250 == 0 or is_last:
                print(f"{done} problems, {counts.total()} executions {dict(counts)}, {failed} failures", flush=True)
            if is_last:
                break
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
