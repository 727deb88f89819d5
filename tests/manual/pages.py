"""Finds the manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def page(name):
    return (ROOT / "docs" / name).read_text()


def title_of(path):
    return path.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(text, language):
    return [code for kind, code in BLOCK.findall(text) if kind == language]


# These need a Spark session, so they are marked `py`, and the tests of the analysis run them.
SESSION_EXAMPLE, SOURCE_EXAMPLE, STREAM_EXAMPLE, JOB_EXAMPLE = blocks(page("reference/spark.md"), "py")
