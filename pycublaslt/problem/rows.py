"""Row counts come in buckets, which share a tuned choice, and those in classes, which share a layer's program."""

from ..views import round_up

ROW_STEP = 16
_CLASSES_IN_AN_OCTAVE = 16


def row_class(rows: int) -> int:
    """Returns the largest count of its class. The default heuristic tells no finer counts apart for pycublaslt's own
    kernels.
    """
    if rows <= 8:
        return rows if rows <= 1 else 8
    return round_up(rows, max(ROW_STEP, (1 << (rows - 1).bit_length()) // (2 * _CLASSES_IN_AN_OCTAVE)))


def row_bucket(rows: int, quantized: bool = False) -> int:
    """Returns the largest count of its bucket."""
    if rows <= 1:
        return rows
    if quantized and rows <= 8:  # the decode kernel has faster forms for these than for 16
        return 8
    return round_up(rows, ROW_STEP) if rows <= 128 else 1 << (rows - 1).bit_length()


def class_tops(max_rows: int) -> list[int]:
    """Returns the largest count of each class, as far as the one that has `max_rows`."""
    tops = [min(1, max_rows)]
    while tops[-1] < max_rows:
        tops.append(row_class(tops[-1] + 1))
    return tops


def bucket_tops(max_rows: int, quantized: bool) -> list[int]:
    """Returns the largest count of each bucket, but none above `max_rows`."""
    tops = [min(1, max_rows)]
    while tops[-1] < max_rows:
        tops.append(min(row_bucket(tops[-1] + 1, quantized), max_rows))
    return tops


def grouped_class(rows: int) -> int:
    """Returns the power of two that stands for a grouped GEMM's rows in the default heuristic, so that warming up meets
    every kernel that it can choose.
    """
    return 1 << (rows - 1).bit_length()


def rows_per_group(rows: int, groups: int) -> float:
    """Estimates the rows in each group of a grouped GEMM, assuming uniform routing."""
    return grouped_class(rows) / groups
