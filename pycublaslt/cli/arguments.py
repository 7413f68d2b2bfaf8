"""The commands and their flags."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from .. import __version__
from ..checkpoints.saving import FORMATS
from ..policies import GROUP_SIZES
from ..quant.quantizer import SCALINGS
from . import cache, check, info, models, tools


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of at most nine digits")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(map(_positive, text.split(",")))


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.lower().partition("x")
    if not k:
        raise argparse.ArgumentTypeError(f"{text!r} is not a weight's shape, such as 4096x14336")
    return _positive(n), _positive(k)


def _add_policy(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    add("--policy", type=str.lower, choices=models.POLICIES, required=required, help="how to quantize dense layers")
    sizes = [*map(str, GROUP_SIZES), "256", "512", "1024", "row"]
    add("--group-size", type=str.lower, choices=sizes, help="default: 128 for int4, 64 for nf4, 32 for fp4, else row")
    add("--zero-points", action="store_true", help="asymmetric integer codes")
    add("--skip", action="append", default=[], metavar="NAME", help="layers to leave dense; repeatable")
    add("--head", type=str.lower, choices=models.POLICIES, help="how to quantize the output head; default: none")
    add("--revision", help="of a model on the hub")


def _add_layers(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("source", nargs="?", help="a checkpoint's folder, or its name on the Hugging Face hub")
    which.add_argument("--shape", type=_shape, action="append", metavar="NxK", help="a weight's shape; repeatable")
    _add_policy(parser, required=False)
    add = parser.add_argument
    add("--dtype", help="of the activations and dense weights; default: the config's, else bf16")
    add("--precision", help="such as fp8 or tf32")
    add("--activation", help="fused into every layer")
    add("--device", default="cuda")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pycublaslt", description="Linear layers on NVIDIA GPUs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(group: Any, name: str, function: Callable[..., Any] | None, summary: str) -> argparse.ArgumentParser:
        added = group.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")
        added.set_defaults(command=function)
        return added

    added = command(commands, "info", info.report, "show the GPUs and libraries, and the remedy for what is missing")
    added.add_argument("--require-gpu", action="store_true", help="exit with 1 unless a GPU can be used")

    added = command(commands, "check", check.report, "compare every kernel family on this GPU with the reference")
    added.add_argument("--device", default="cuda", help="default: cuda")

    _add_layers(added := command(commands, "tune", models.tune, "tune a model's layers into the cache"))
    rows = added.add_mutually_exclusive_group()
    rows.add_argument("--max-rows", type=_positive, default=4096, help="tune every bucket up to this; default: 4096")
    rows.add_argument("--rows", type=_counts, metavar="M,M", help="tune just these row counts")
    added.add_argument("--exhaustive", action="store_true", help="also search around the leaders, 3 s a choice")

    _add_layers(added := command(commands, "bench", models.bench, "time a model's layers against dense cuBLASLt"))
    added.add_argument("--rows", type=_counts, default=[1, 16, 256, 4096], metavar="M,M", help="default: 1,16,256,4096")

    added = command(commands, "quantize", models.quantize, "quantize a checkpoint, and save it")
    added.add_argument("source", help="a checkpoint's folder, or its name on the Hugging Face hub")
    added.add_argument("target", help="a new or empty folder, or a pycublaslt checkpoint to replace")
    _add_policy(added, required=True)
    added.add_argument(
        "--format",
        type=str.lower,
        choices=FORMATS,
        default=FORMATS[0],
        help="default: pycublaslt; other engines read compressed-tensors",
    )
    added.add_argument(
        "--scaling",
        type=str.lower,
        choices=SCALINGS,
        default=SCALINGS[0],
        help="default: best, which searches for the 4-bit scales with the least error",
    )
    added.add_argument(
        "--calibration",
        metavar="self|none|FILE",
        help="the text to fit the weights to; default: self for 4-bit causal language models on a GPU, else none",
    )
    added.add_argument("--device", help="where to work; default: cuda if there is a GPU")

    summary = "run a Python package's command with the transformers plug-in imported"
    added = commands.add_parser("run", help=summary, description=summary)
    added.add_argument("tool", help="a console script, such as transformers or lm_eval")
    added.add_argument("arguments", nargs=argparse.REMAINDER, help="the tool's own")
    added.set_defaults(command=tools.prepare)

    actions = command(commands, "cache", None, "list or clear the cache").add_subparsers(
        required=True, metavar="ACTION"
    )
    command(actions, "list", cache.listing, "list the tuned choices")
    added = command(actions, "clear", cache.clear, "delete the tuned choices and compiled kernels")
    added.add_argument("--only", choices=list(cache.KINDS), help="delete just one kind")
    return parser
