"""The command line. Each command returns plain data, which is printed as tables or as JSON."""

import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import ArgumentError, ArgumentTypeError, Error
from ..runtime.cuda import translate
from .arguments import make_parser

FAILED, WRONG_USE, INTERRUPTED = 1, 2, 130


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = f"{value:.2f}" if isinstance(value, float) else "" if value is None else str(value)
    return text if text.isprintable() else ascii(text)  # names come from files


def _table(rows: list[dict[str, Any]]) -> str:
    cells = [[name.replace("_", " ") for name in rows[0]], *([*map(_text, row.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _render(report: dict[str, Any]) -> str:
    tables = [_table(value) for value in report.values() if value and isinstance(value, list)]
    facts = [
        f"{name.replace('_', ' ')}: {_text(value)}" for name, value in report.items() if not isinstance(value, list)
    ]
    return "\n\n".join([*tables, "\n".join(facts)])


def main(arguments: Sequence[str] | None = None) -> int:
    options = (parser := make_parser()).parse_args(arguments)
    if options.json and "tool" in options:
        parser.error("run has no --json, since the output is the tool's own")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pycublaslt: {message}", file=sys.stderr)
            report = options.command(options)
    except KeyboardInterrupt:
        print("pycublaslt: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as failure:
        error = translate(failure)
        message = str(error) if isinstance(error, Error | OSError) else f"{type(error).__name__}: {error}"
        if options.json:
            print(json.dumps({"error": type(error).__name__, "message": message}))
        print(f"pycublaslt: {' '.join(message.splitlines())}", file=sys.stderr)
        return WRONG_USE if isinstance(error, ArgumentError | ArgumentTypeError) else FAILED
    if "tool" in options:  # its errors, warnings and exit status are its own
        return report()
    print(json.dumps(report, indent=1) if options.json else _render(report))
    lacks_gpu = getattr(options, "require_gpu", False) and not report["gpu_ready"]
    return FAILED if lacks_gpu or report.get("failures") else 0
