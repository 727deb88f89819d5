"""Says what the figures mean, in plain sentences. A finding never claims more than its figures show."""

from pubsub_udp.analysis.figures import Report
from pubsub_udp.analysis.output.findings.finding import Finding, Level
from pubsub_udp.analysis.output.findings.hops import hop_findings
from pubsub_udp.analysis.output.findings.latency import latency_findings
from pubsub_udp.analysis.output.findings.limits import limit_findings
from pubsub_udp.analysis.output.findings.loss import loss_findings

__all__ = ["Finding", "Level", "findings_of"]


def findings_of(report: Report) -> list[Finding]:
    """Return a bounded number of findings: on loss, latency, hops, and what the capture cannot show."""
    return [*loss_findings(report), *latency_findings(report), *hop_findings(report), *limit_findings(report)]
