"""The report adds up the processes' results, and puts them into words."""

from typing import Any

from pubsub_udp.cli.load.latencies import Latencies
from pubsub_udp.cli.load.plan import Plan
from pubsub_udp.text import counted


def summarise(
    plan: Plan, start: float, published: list[dict[str, Any]], received: list[dict[str, Any]]
) -> dict[str, Any]:
    def flow(messages: int, results: list[dict[str, Any]]) -> dict[str, float]:
        seconds = max(each["last_at"] for each in results) - start if messages else 0.0
        rate = messages / seconds if messages else 0.0
        return {
            "messages": messages,
            "seconds": round(seconds, 6),
            "messages_per_s": round(rate, 1),
            "mb_per_s": round(rate * plan.size / 1e6, 3),
        }

    delivered = sum(each["delivered"] for each in received)
    settings = plan._asdict()
    return {
        "version": 1,
        "prefix": settings.pop("root"),
        "classic": settings.pop("is_classic"),
        **settings,
        "confirmed": flow(plan.messages, published),
        "delivered": flow(delivered, received) if received else None,
        "latency_ms": _latency(received) if delivered else None,
        "missed": plan.messages * plan.subscribers - delivered,
        "gap_reasons": sorted({reason for each in received for reason in each["gap_reasons"]}),
        "disordered": sum(each["disordered"] for each in received),
        "damaged": sum(each["damaged"] for each in received),
    }


def _latency(received: list[dict[str, Any]]) -> dict[str, float]:
    latencies = Latencies()
    for each in received:
        latencies.merge(*each["latencies"])
    return latencies.percentiles_ms()


def announcement(plan: Plan) -> str:
    return (
        f"sending {counted(plan.messages, 'message')} of {plan.size:,} bytes"
        f" {f'at {plan.rate:,g} a second' if plan.rate else 'at full speed'}:"
        f" {counted(plan.publishers, 'publisher')}, {counted(plan.subscribers, 'subscriber')},"
        f" {counted(plan.topics, 'topic')} under {plan.root}/"
    )


def as_text(report: dict[str, Any]) -> str:
    rows = {
        name: (
            f"{flow['messages_per_s']:>9,.0f} msg/s  {flow['mb_per_s']:>7,.2f} MB/s"
            f"  {flow['messages']:,} in {flow['seconds']:,.2f} s"
        )
        for name in ("confirmed", "delivered")
        if (flow := report[name])
    }
    if latency := report["latency_ms"]:
        rows["latency"] = "  ".join(f"{name} {value:,.2f}" for name, value in latency.items()) + " ms"
        if not report["rate"]:
            rows["latency"] += " (includes queueing; see --rate)"
    if report["subscribers"]:
        reasons = ", ".join(report["gap_reasons"])
        rows["missed"] = f"{report['missed']:,}" + (f" ({reasons})" if reasons else "")
        rows["checked"] = faults(report) or "each came in order, once and intact"
    return "".join(f"{name:<11}{text}\n" for name, text in rows.items())


def faults(report: dict[str, Any]) -> str:
    """Return what happened that must never happen, if anything."""
    found = {"came twice or out of order": report["disordered"], "had the wrong content": report["damaged"]}
    return ", and ".join(f"{counted(count, 'message')} {what}" for what, count in found.items() if count)
