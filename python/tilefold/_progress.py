"""Progress on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int], object]
#: True or False for a bar, None for a bar in a terminal or a notebook, or `report(done, total)`.
Progress: TypeAlias = bool | Report | None

_WIDTH = 30
_SECONDS_BETWEEN_DRAWS = 0.1


def _is_watched() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


@contextlib.contextmanager
def reporting(progress: Progress, label: str) -> Iterator[Report]:
    """The function to call as the work goes on."""
    if callable(progress):
        yield progress
        return
    shown = _is_watched() if progress is None else progress
    drawn_at: float | None = None

    def draw(done: int, total: int) -> None:
        nonlocal drawn_at
        now = time.monotonic()
        if shown and (drawn_at is None or done >= total or now - drawn_at > _SECONDS_BETWEEN_DRAWS):
            drawn_at = now
            share = done / total if total else 1.0
            bar = "#" * int(share * _WIDTH)
            print(f"\r{label} [{bar:{_WIDTH}}] {share:4.0%}", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if drawn_at is not None:
            print(file=sys.stderr)
