"""Completes the two pages of the manual that are made from other files."""

import re
from pathlib import Path

import mfshrink


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        names = [name for name in mfshrink.__all__ if name != "terms"]  # it has its own section
        paths = [f"{getattr(mfshrink, name).__module__}.{name}" for name in names]
        return markdown.replace("<!-- public names -->", "\n".join(f"::: {p}" for p in paths))
    if page.file.src_uri == "benchmarks.md":
        areas = sorted(Path(__file__).parent.glob("benchmarks/*.md"))
        for area in areas:
            text = re.sub(r"\]\((\w+\.md)", r"](benchmarks/\1", area.read_text(encoding="utf-8"))
            text = text.replace("](../", "](")
            markdown += f'\n\n<a id="{area.stem}"></a>\n\n{text}'
    return re.sub(r"\]\(benchmarks/(\w+)\.md[^)]*\)", r"](benchmarks.md#\1)", markdown)
