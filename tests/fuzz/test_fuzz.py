"""Quick slices of the fuzzers, and faults that the differential one must catch."""

import ast

import pytest

import pycublaslt as lt
from pycublaslt.planning import planner
from pycublaslt.planning.candidates import build
from pycublaslt.runtime.launch import zeroing_program
from pycublaslt.runtime.programs import Program, Ready
from pycublaslt.views import View
from tests.fuzz.experts import experts_case
from tests.fuzz.layers import LayerCase
from tests.fuzz.products import ListCase, run_seed, steps_case
from tests.support.backends import Host
from tests.support.processes import python

SEED = 587  # a product of two matrices, with an alpha


@pytest.mark.parametrize("first", range(0, 400, 20))
def test_every_candidate_of_random_problems(backend, first):
    for seed in range(first, first + (20 if backend.device == "cpu" else 2)):  # a GPU has many kernels to compile
        counts, failures = run_seed(seed, backend)
        assert counts and not failures, failures[0]


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_candidate_of_random_gates_and_norms(backend, first):
    for seed in range(first, first + (50 if backend.device == "cpu" else 1)):
        counts, failures = run_seed(seed, backend, LayerCase)
        assert counts and not failures, failures[0]


def test_a_result_beyond_fp16_is_infinite():
    counts, failures = run_seed(7300339, Host(), LayerCase)
    assert counts and not failures, failures[0]


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_every_candidate_of_random_experts(backend, first):
    for seed in range(first, first + (10 if backend.device == "cpu" else 2)):
        counts, failures = run_seed(seed, backend, experts_case)
        assert counts and not failures, failures[0]


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_every_candidate_of_random_lists(backend, first):
    for seed in range(first, first + (20 if backend.device == "cpu" else 4)):
        counts, failures = run_seed(seed, backend, ListCase)
        assert counts and not failures, failures[0]


def test_the_steps_at_random_sizes(backend, torch):
    for seed in range(3):
        counts, failures = run_seed(seed, backend, steps_case)
        assert counts and not failures, failures[0]


def test_a_mixture_may_err_by_its_roundings_and_no_more():
    case = experts_case(Host(), 430)  # one term is nearly all of an element
    for choice in case.choices():
        case.check(choice)
    case.mixture.values["down"][15] *= 1.05
    for choice in case.choices():
        with pytest.raises(AssertionError, match="are wrong"):
            case.check(choice)


def zeroing_an_element_of_a(problem, choice):
    zero = zeroing_program(problem.device, problem.a.narrow(-2, 0, 1).narrow(-1, problem.k - 1, 1))
    return Program.chain([zero, build(problem, choice)])


def writing_past_the_end(problem, choice):
    stray = View.dense("out", lt.DType.UINT8, (1,))._replace(offset=problem.out.extent[1])
    return Program.chain([build(problem, choice), zeroing_program(problem.device, stray)])


def scaling_by_alpha_twice(problem, choice):
    right = build(problem, choice)
    run = right.load(problem.device)
    wrong = Ready(lambda pointers, stream, alpha, beta: run(pointers, stream, alpha**2, beta))
    return Program((wrong,), right.scratch_bytes)


def leaving_the_last_row(problem, choice):
    return build(next(problem.slices("m", problem.m - 1)), choice)


@pytest.mark.parametrize(
    ("fault", "symptoms"),
    [
        (zeroing_an_element_of_a, ["elements are wrong", "an array was written"]),
        (writing_past_the_end, ["a byte outside the array was written"]),
        (scaling_by_alpha_twice, ["elements are wrong"]),
        (leaving_the_last_row, ["elements are wrong"]),
    ],
)
def test_a_planted_fault_is_caught(backend, fault, symptoms, monkeypatch):
    assert not run_seed(SEED, backend)[1]
    monkeypatch.setattr(planner, "build", fault)
    lt.clear_memory_cache()
    report = "".join(run_seed(SEED, backend)[1])
    lt.clear_memory_cache()
    assert all(symptom in report for symptom in symptoms), report


def test_damaged_checkpoints_and_cache_entries_raise_only_our_errors():
    outcomes = ast.literal_eval(python("-m", "tests.fuzz.readers", "--cases", 600))
    assert outcomes.keys() == {"read", "refused"} and min(outcomes.values()) > 100
