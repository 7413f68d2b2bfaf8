"""A stage for tests/test_design.py: it multiplies each column by a value of `mix`, and may then add up pairs."""

from collections.abc import Mapping
from typing import NamedTuple

from ..runtime.compiler import Specialization
from ..runtime.launch import Grid, KernelLaunch
from ..runtime.programs import Program
from ..views import View, ceil_div
from .step import arguments_with_matrices, base_pointers, type_settings, values_of_matrices

ROLES = ("source", "mix", "out")
ARGUMENTS = arguments_with_matrices(ROLES, "count")


def scale(value, terms):
    return value * terms["mix"]


def add_pairs(value, terms):
    mixed = scale(value, terms)
    return mixed[..., ::2] + mixed[..., 1::2]


class Mix(NamedTuple):
    views: Mapping[str, View]

    def program(self, device):
        if not (count := self.views["out"].size):
            return Program()
        kernel = Specialization.of("mix", ARGUMENTS, **type_settings(ROLES, self.views), bytewise=True)
        constants = {"count": count} | values_of_matrices(ROLES, self.views)
        return KernelLaunch(kernel, Grid(ceil_div(count, 256), 256), base_pointers(self.views), constants).program()
