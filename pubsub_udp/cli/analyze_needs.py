"""Check that the `analysis` extra is installed."""

import importlib.util
from collections.abc import Sequence
from typing import Final

from pubsub_udp.errors import CaptureError

REPORT_MODULES: Final = ("jinja2", "matplotlib")
_MODULES: Final = ("numpy", "pandas", "pyarrow", "pyspark")


def require_analysis(further_modules: Sequence[str] = ()) -> None:
    """Raise CaptureError, saying what to install, if a module is missing."""
    if missing := [name for name in (*_MODULES, *further_modules) if importlib.util.find_spec(name) is None]:
        raise CaptureError(
            f"the analysis needs {', '.join(missing)}: run `pip install 'pubsub-udp[analysis]'`"
        )
