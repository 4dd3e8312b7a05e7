"""A progress bar that appears only on long work."""

import sys
import time
from typing import Any, Self

_PATIENCE_SECONDS = 1.0


class Progress:
    """Counts work on stderr: always, never, or (None) when slow in a terminal or notebook."""

    def __init__(self, show: bool | None, label: str, unit: str) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._show = watched if show is None else show
        self._due = time.monotonic() + (0 if show else _PATIENCE_SECONDS)
        self._label, self._unit, self._done = label, unit, 0
        self._bar: Any = None

    def advance(self, count: int = 1, total: int | None = None) -> None:
        """Record finished work, and the total now expected."""
        self._done += count
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(count)
        elif self._show and time.monotonic() >= self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc=self._label, unit=self._unit, initial=self._done, total=total, leave=False
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
