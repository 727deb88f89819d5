"""The manual's examples that need Spark. Their mark is `py`, so tests/test_docs.py starts no JVM for them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(language, name="analysis.md"):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


REPORT_EXAMPLE, SESSION_EXAMPLE, SOURCE_EXAMPLE, STREAM_EXAMPLE, JOB_EXAMPLE = blocks("py")
