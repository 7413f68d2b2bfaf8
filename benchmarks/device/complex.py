"""Device time of complex products, against torch."""

import torch

import pycublaslt as lt

from ..measure import check, cold_copies, device_times
from ..report import Report

# Batch, M, N, K, and how torch's lazy views conjugate b.
CASES = [
    (1, 16, 4096, 4096, "mH"),
    (1, 16, 4096, 4096, "conj"),
    (1, 256, 256, 8192, ""),
    (1, 1024, 1024, 1024, ""),
    (1, 1024, 1024, 1024, "conj"),
    (1, 2048, 2048, 2048, "mH"),
    (64, 128, 128, 128, ""),
]
VIEWS = {"": lambda b: b, "mH": lambda b: b.mH, "conj": torch.conj}


def measure(dtype, batch, m, n, k, view):
    def normal(*shape):
        return torch.randn((batch, *shape), dtype=dtype, device="cuda").squeeze(0)

    a, b, out = normal(m, k), normal(n, k) if view == "mH" else normal(k, n), normal(m, n)
    factors = [VIEWS[view](copy) for copy in cold_copies(b)]
    expected = torch.view_as_real(a.cdouble() @ factors[0].cdouble())
    calls = {"torch": lambda b: torch.matmul(a, b, out=out)}
    tunes = ("heuristic", "measure", *["exhaustive"] * (m <= 16))  # on large products a search takes long
    for tune in tunes:
        plan = lt.plan_matmul(a, factors[0], tune=tune)
        calls[tune] = lambda b, plan=plan: plan.execute(a, b, out=out)
    for call in calls.values():
        out.fill_(torch.nan)
        check(torch.view_as_real(call(factors[0])), expected, 1e-5)
    times = device_times({name: (call, factors) for name, call in calls.items()}, m)
    labels = {"": str(lt.dtype(dtype)), "Batch, M, N, K": (batch, m, n, k), "b": view}
    return labels | times | {"speed-up": times["torch"] / times[tunes[-1]]}


def run():
    report = Report("Complex products, device microseconds")
    report.rows += [measure(dtype, *case) for dtype in (torch.complex64, torch.complex128) for case in CASES]
    report.target("slowest case's time over torch's", 1 / min(row["speed-up"] for row in report.rows), at_most=1.02)
    return report
