"""Makes any JSON document fit to be shown."""

from typing import Any

import pyarrow as pa

from pubsub_udp.analysis.figures import Report
from pubsub_udp.analysis.results import SCHEMAS


def completed(report: Report) -> Report:
    """Return the document with every absent figure as unknown, so that a trimmed one can be shown too."""
    document: dict[str, Any] = {
        "window": dict.fromkeys(("since_ns", "until_ns", "interval_s")) | report.get("window", {})
    }
    for name, schema in SCHEMAS.items():
        unknown: Report = {field.name: [] if pa.types.is_list(field.type) else None for field in schema}
        document[name] = [{**unknown, **row} for row in report.get(name, ())]
    return document
