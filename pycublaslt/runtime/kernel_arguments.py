"""The struct that a kernel takes, declared by its members' names. Compiling the kernel checks the declaration."""

import struct
from collections.abc import Mapping, Sequence

MAP_BYTES = 128  # of a tensor map
_CODES = {"u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}


class Arguments:
    """A kernel's `struct Arguments`: its `pointers`, the doubles alpha and beta, then its `constants` with their
    dtypes.

    A name is as C++ spells it after `args.`, such as "options.bias_type" or "base[SOURCE]". The struct may have no
    gaps, so that no member can hide in one. `maps` are the members of a second parameter, `struct Maps`, for TMA.
    """

    def __init__(self, pointers: Sequence[str], constants: Mapping[str, str], maps: Sequence[str] = ()) -> None:
        self.pointers, self.constants, self.maps = tuple(pointers), dict(constants), tuple(maps)
        self.names = frozenset([*pointers, *maps])
        self.pack_call = struct.Struct(f"={len(pointers)}q2d").pack  # the part that differs from call to call
        self._pack_constants = struct.Struct("=" + "".join(_CODES[kind] for kind in constants.values())).pack
        self.assertions = self._assertions()

    def pack_constants(self, values: Mapping[str, float]) -> bytes:
        assert len(values) == len(self.constants), values.keys() ^ self.constants.keys()
        return self._pack_constants(*map(values.__getitem__, self.constants))

    def _assertions(self) -> str:
        """Returns C++ for the end of the kernel's source, in the macros of common/arguments.cuh."""
        lines = [f"ASSERT_POINTER({name}, {8 * index});" for index, name in enumerate(self.pointers)]
        offset = 8 * len(self.pointers)
        for name, kind in {"alpha": "double", "beta": "double", **self.constants}.items():
            lines.append(f"ASSERT_NUMBER({name}, {kind}, {offset});")
            offset += struct.calcsize("=" + _CODES[kind])
        lines.append(f"ASSERT_SIZE(Arguments, {offset});")
        if self.maps:
            lines += [f"ASSERT_OFFSET(Maps, {name}, {MAP_BYTES * index});" for index, name in enumerate(self.maps)]
            lines.append(f"ASSERT_SIZE(Maps, {MAP_BYTES * len(self.maps)});")
        return "\n".join(lines)


def of_type(kind: str, *names: str) -> dict[str, str]:
    """Declares several constants of one C type."""
    return dict.fromkeys(names, kind)


def divisor_members(*names: str) -> dict[str, str]:
    """Declares several `Divisor`s of common/divisor.cuh."""
    return of_type("u64", *(f"{name}.{member}" for name in names for member in ("value", "inverse")))


def divisor_values(name: str, value: int) -> dict[str, int]:
    return {f"{name}.value": value, f"{name}.inverse": -(-(1 << 63) // value)}
