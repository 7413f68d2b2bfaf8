"""How other programs, and pycublaslt's own files, put several codes in one word."""

from typing import NamedTuple

import numpy as np

from ..steps.host import Values
from ..views import View

IN_ORDER = tuple(range(16))


class Fields(NamedTuple):
    """Says how codes are packed into a matrix of little-endian words with N before K.

    The default is one code per byte.
    """

    bits: int = 8
    axis: int = 1  # along which a word's codes follow each other
    order: tuple[int, ...] = IN_ORDER  # the field of each of them, from the lowest
    flip: int = 0  # bits to invert, which turn a signed code into an unsigned one
    unsorted: bool = False  # the columns are still to be put in the weight's `column_order`

    def unpack(self, words: Values, length: int) -> Values:
        """Returns one code per byte, and `length` of them along the packed axis."""
        lines = np.ascontiguousarray(words if self.axis else words.T)
        octets, per_byte = lines.view(np.uint8), 8 // self.bits
        codes = np.stack([octets >> self.bits * i & (1 << self.bits) - 1 for i in range(per_byte)], axis=-1)
        codes = codes.reshape(*lines.shape, -1)
        if self.order != IN_ORDER:
            codes = codes[..., self.order]
        codes = codes.reshape(len(lines), -1)[:, :length] ^ np.uint8(self.flip)
        return codes if self.axis else codes.T

    def constants(self, words: View) -> dict[str, int]:
        """Returns the member `fields` of pack_codes.cu's arguments."""
        shift = (words.dtype.bits // self.bits).bit_length() - 1
        return {
            "fields.row_step": words.strides[0],
            "fields.column_step": words.strides[1],
            "fields.row_shift": 0 if self.axis else shift,
            "fields.column_shift": shift if self.axis else 0,
            "fields.bits": self.bits,
            "fields.order": sum(field << 4 * index for index, field in enumerate(self.order)),
            "fields.flip": self.flip,
        }


ONE_A_BYTE = Fields()
