"""Runs Python in other processes."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, output + errors
    return output


def python(*arguments, **environment):
    return output_of(start(*arguments, **environment))


def end_rank():
    """Ends a rank whose checks have passed. With gloo, the process exits without shutting Python down.

    Once a DTensor has been used, gloo's threads outlive `destroy_process_group`. One that is late in releasing its
    last tensor then asks for the GIL during the shutdown, which aborts the process.
    """
    import torch.distributed as dist

    backend = dist.get_backend()
    dist.destroy_process_group()
    print("passed", flush=True)
    if backend == "gloo":
        os._exit(0)
