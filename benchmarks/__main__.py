"""Runs the benchmarks on the current GPU: python -m benchmarks [suite ...]. Needs torch."""

import argparse
import dataclasses
import json
import sys
import time
import traceback
from pathlib import Path

import pycublaslt as lt

from . import picture
from .suites import SUITES, in_a_new_process, run_suite, versions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("benchmark-results/results.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not in_a_new_process(lt.gpu_available):
        sys.exit("The benchmarks need an NVIDIA GPU, and none was found.")
    results, failed = {"versions": in_a_new_process(versions)}, []
    setup = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    print(setup)
    sections = [
        "# Benchmark tables",
        f"`make bench` wrote this page, with {setup}. [Benchmarks](benchmarks.md) has the method.",
    ]
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for suite in options.suites or SUITES:
        start = time.perf_counter()
        try:
            report = in_a_new_process(run_suite, suite)
        except Exception:
            traceback.print_exc()
            failed.append(suite)
            continue
        print(f"\n{report}\n\n{suite} took {time.perf_counter() - start:.0f} s", flush=True)
        results[suite] = dataclasses.asdict(report)
        options.json.write_text(json.dumps(results, indent=1))
        sections.append(str(report))
        (options.json.parent / "benchmark-tables.md").write_text("\n\n".join(sections) + "\n")
    picture.draw(results, options.json.parent)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
