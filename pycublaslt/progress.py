"""Progress bars, which appear on a terminal only, and only for long work."""

from collections.abc import Iterable
from typing import Any

DELAY_SECONDS = 1.0


def progress(items: Iterable[Any] | None, title: str, unit: str, total: int | None = None) -> Any:
    from tqdm import tqdm  # slow to import, and a process that finds its plans in the cache never needs it

    return tqdm(items, title, total, unit=f" {unit}", delay=DELAY_SECONDS, leave=False, disable=None)
