"""The row counts that share one tuned choice."""

import bisect

from ..views import round_up


def row_bucket(rows: int, quantized: bool = False) -> int:
    """The largest row count that shares its tuning with this one."""
    if rows <= 1:
        return rows
    if quantized and rows <= 8:  # the decode kernel has faster forms for these than for 16
        return 8
    return round_up(rows, 16) if rows <= 128 else 1 << (rows - 1).bit_length()


def bucket_rows(rows: int, quantized: bool = False) -> range:
    """The row counts of this one's bucket, up to itself."""
    top = row_bucket(rows, quantized)
    return range(bisect.bisect_left(range(rows), top, key=lambda count: row_bucket(count, quantized)), rows + 1)


def bucket_tops(max_rows: int, quantized: bool) -> list[int]:
    tops = [min(1, max_rows)]
    while tops[-1] < max_rows:
        tops.append(min(row_bucket(tops[-1] + 1, quantized), max_rows))
    return tops
