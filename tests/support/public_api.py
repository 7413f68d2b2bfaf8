"""Lists the public names, signatures and flags. Run it to add new ones to the record, which never loses any."""

import argparse
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

from pycublaslt.cli.arguments import make_parser

RECORD = Path(__file__).parents[1] / "data/public-api.json"
MODULES = ("pycublaslt", "pycublaslt.binding", "pycublaslt.torch", "pycublaslt.transformers")
MADE_BY_US = ("BoundCall", "Checkpoint", "Plan", "QuantizedWeight")  # their constructors are not public


def parameters(function):
    """A word for each: "0:x" is positional, "*:x" a keyword, and "=" gives a default."""
    try:
        found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    except ValueError:
        return []
    words = []
    for index, each in enumerate(found):
        place = {each.KEYWORD_ONLY: "*", each.VAR_KEYWORD: "**", each.VAR_POSITIONAL: "..."}.get(each.kind, index)
        default = "" if each.default is each.empty else "=" + re.sub(r"\s| at 0x\w+", "", repr(each.default))
        words.append(f"{place}:{each.name}{default}")
    return words


def members(name, kind):
    if issubclass(kind, enum.Enum):
        yield (
            name,
            [f"{key}={int(each)}" if isinstance(each, int) else f"{key}=" for key, each in kind.__members__.items()],
        )
    elif issubclass(kind, Exception):
        yield name, [f"is={base.__name__}" for base in kind.__mro__[1:]]
    else:
        yield name, [] if kind.__name__ in MADE_BY_US else parameters(kind)
    for base in (base for base in kind.__mro__ if base.__module__.startswith("pycublaslt")):
        for member in (*vars(base), *vars(base).get("__annotations__", ())):
            if (not member.startswith("_") or member == "__call__") and member not in getattr(kind, "__members__", ()):
                value = getattr(kind, member, None)
                yield f"{name}.{member}", parameters(value) if inspect.isroutine(value) else []


def flags(name, parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from flags(f"{name} {command}", inner)
        else:
            word = (action.option_strings or [action.dest])[-1]
            words += [word + "=" * (not action.required), *(f"{word}={choice}" for choice in action.choices or ())]
    yield name, words


def surface(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{module_name}.{name}"
        found |= (
            members(path, value) if inspect.isclass(value) else {path: parameters(value) if callable(value) else []}
        )
    return found | (dict(flags("pycublaslt", make_parser())) if module_name == "pycublaslt" else {})


def breaks(recorded, current):
    """What a program written against the record would miss, or would newly have to pass."""
    found = [f"{name} is gone" for name in recorded.keys() - current.keys()]
    for name in recorded.keys() & current.keys():
        old, new = set(recorded[name]), set(current[name])
        found += [f"{name} lost {word}" for word in old - new]
        found += [
            f"{name} now needs {word}" for word in new - old if "=" not in word and not word.startswith(("**", "..."))
        ]
    return sorted(found)


def recorded(module_name):
    return {name: words.split() for name, words in json.loads(RECORD.read_text()).get(module_name, {}).items()}


if __name__ == "__main__":
    current = {name: surface(name) for name in MODULES}
    if broken := [line for name in MODULES for line in breaks(recorded(name), current[name])]:
        raise SystemExit("\n".join(broken))
    record = {module: {name: " ".join(words) for name, words in names.items()} for module, names in current.items()}
    RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
