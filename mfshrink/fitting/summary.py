"""The text of a summary."""

from typing import Any

import numpy as np

_COUNTED = {
    "empty": "{} with too few observations: NaN",
    "unfilled": "{} missing points left as NaN; max_gap=np.inf fills all",
    "dropped": "{} outliers",
}


def summary_text(title: str, rows: dict[str, str], counts: dict[str, int], notes: list[str]) -> str:
    """A title, then a line for each row, each count that is not 0, and each note."""
    counted = [(name, _COUNTED[name].format(count)) for name, count in counts.items() if count]
    lines = [*rows.items(), *counted, *(("note", note) for note in notes)]
    return "\n".join([title, *(f"  {name:15}{text}" for name, text in lines)])


def brief(value: Any) -> str:
    """A number, or the range of several."""
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value))})"
    low, high = np.fmin.reduce(value, axis=None), np.fmax.reduce(value, axis=None)
    show = "d" if np.issubdtype(np.asarray(value).dtype, np.integer) else ".6g"
    return f"{low:{show}} to {high:{show}}" if low < high else f"{low:{show}}"
