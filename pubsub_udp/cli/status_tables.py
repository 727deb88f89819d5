"""These functions format a broker's status for people to read."""

from collections.abc import Iterator
from typing import Any, Final

from rich.console import Group, RenderableType
from rich.text import Text

from pubsub_udp.cli.tables import heading, table
from pubsub_udp.text import counted, printable

Status = dict[str, Any]

TIME_UNITS: Final = (("d", 86_400), ("h", 3600), ("min", 60))
TITLES: Final = {
    "advertisements": "Advertisements, which route subscriptions (T_A, or SRT)",
    "subscriptions": "Subscriptions, which route publications (T_S, or PRT)",
}


def render_status(found: Status, rates: dict[str, float]) -> RenderableType:
    cut = found.get("cut", {})
    counts = ", ".join(
        counted(cut.get(name, len(found[name])), name[:-1]) for name in ("clients", "topics", "subscriptions")
    )
    dropped = "".join(
        f"; {count:,} {what.replace('_', ' ')}" for what, count in found["dropped"].items() if count
    )
    is_linked = "network" in found and bool(found["peers"])
    summary = [f"core: {'compiled' if found['compiled'] else 'plain Python'}"] if "compiled" in found else []
    summary += [*(_network(found) if is_linked else ()), *_ring(found), *_store(found), *_mqtt(found)]
    summary += [f"too long to send whole, and cut short: {', '.join(cut)}"] if cut else []
    return Group(
        heading(f"{found['name']}: {counts}{dropped}"),
        *(Text(printable(line)) for line in summary),
        *(_members(found) if "ring" in found else _peers(found)),
        *_limits(found),
        *_clients(found),
        *_topics(found, rates),
        *_backed_up(found),
        # Without peers, an advertisement of a whole topic says no more than the topic's publishers do.
        *_routing_table(
            "advertisements", [row for row in found["advertisements"] if is_linked or row["filter"]]
        ),
        *_routing_table("subscriptions", found["subscriptions"]),
        *_durable(found),
        *_groups(found),
        *(_routes(found) if is_linked else ()),
    )


def _network(found: Status) -> Iterator[str]:
    network = found["network"]
    spare = sum(not link["on_tree"] for link in network["links"])
    yield (
        f"network: {len(network['brokers'])} broker(s), {len(network['links'])} link(s), {spare} spare;"
        f" {found['routing']} routing; the tree's root is {network['root']}"
        + ("" if network["ready"] else "; the tables are being rebuilt")
    )
    if network["awaited"]:
        yield f"cut off: {', '.join(network['awaited'])}; {network['kept_bytes']:,} bytes in memory for them"
    for row in network.get("backlogs", ()):  # A broker of an earlier release lists none.
        state = "catching up" if row["absent_s"] is None else f"away for {row['absent_s']:,.0f} s"
        yield (
            f"backlog for {row['peer']} ({state}): up to {row['messages']:,} message(s)"
            f" on {row['topics']:,} topic(s), {row['bytes']:,} bytes in the store"
        )
    if "rendezvous" in network:
        yield f"rendezvous broker: {network['rendezvous']}; {_bloom(network)}"
    if "rendezvous" in network or network["wasted"]:
        yield f"wasted hops: {network['wasted']:,} message(s) came here for nobody"


def _bloom(network: Status) -> str:
    bloom = network["bloom"]
    if not bloom["filters_sent"]:
        return "this broker has made no Bloom filter"
    last = f", the last of {bloom['last_bits']} bits for {len(bloom['last_links'])} links"
    return (
        f"{bloom['filters_sent']:,} Bloom filter(s) made here{last if bloom['last_bits'] else ''};"
        f" mean false-positive rate {100 * bloom['false_positive_rate']:.2g}%"
    )


def ring_counts(found: Status) -> list[int]:
    """Return the counts of the topics owned and backed up, even if their lists are cut."""
    cut = found.get("cut", {})
    return [cut.get(f"ring.{name}", len(found["ring"][name])) for name in ("owned", "backed_up")]


def _ring(found: Status) -> Iterator[str]:
    if not (ring := found.get("ring")):
        return
    if ring["members"]:
        copies = f"{ring['copies']}{'' if ring['restored'] else ', being restored'}"
        yield f"ring: {len(ring['members'])} member(s), epoch {ring['epoch']}; copies of each topic: {copies}"
        owned, backed_up = ring_counts(found)
        yield f"this broker owns {owned:,} topic(s), and backs up {backed_up:,}"
    if ring["problem"]:
        yield f"problem: {ring['problem']}"


def _store(found: Status) -> Iterator[str]:
    if store := found.get("store"):
        yield f"kept: {store['bytes']:,} bytes of messages"
        if store.get("damaged"):
            yield f"damaged: {store['damaged']:,} items since the broker started; its log names them"
        if store["problem"]:
            yield f"problem: the store cannot be written ({store['problem']})"


def _mqtt(found: Status) -> Iterator[str]:
    if not (mqtt := found.get("mqtt")):
        return
    offline = mqtt["offline_sessions"]
    yield (
        f"mqtt: {counted(mqtt['connections'], 'connection')}"
        f"{'' if offline is None else ', ' + counted(offline, 'offline session')};"
        f" {counted(mqtt['received'], 'message')} received, {mqtt['sent']:,} sent;"
        f" {counted(mqtt['gaps'], 'gap')}; {mqtt['refused']:,} refused"
    )
    if closed := ", ".join(f"{reason} ({count:,})" for reason, count in mqtt["closed"].items()):
        yield f"mqtt connections closed: {closed}"


def _members(found: Status) -> list[RenderableType]:
    ring, own = found["ring"], found["name"]
    rows = {own: (None, "this broker", None, None)} | {
        row["name"]: (row["address"], "up" if row["up"] else "down", row["publications_sent"], row["problem"])
        for row in found["peers"]
    }

    def place(name: str) -> str:
        sides = (side for side in ("predecessor", "successor") if ring[side] == name != own)
        return ", ".join(sides) if name in ring["members"] else "not a member"

    cells = ((name, address, place(name), *rest) for name, (address, *rest) in sorted(rows.items()))
    return table(("member", "address", "place", "link", ">copied", "problem"), cells)


def _backed_up(found: Status) -> list[RenderableType]:
    return table(("backed-up topic",), ([name] for name in found.get("ring", {}).get("backed_up", ())))


def _durable(found: Status) -> list[RenderableType]:
    rows = (
        (
            row["name"],
            ", ".join(row["patterns"]),
            row["filter"],
            row["unread"],
            row["client"],
            None if row["client"] else round(row["idle_s"]),
        )
        for row in found.get("durable", ())
    )
    unread = ">unread here" if "ring" in found else ">unread"
    return table(("name", "patterns", "filter", unread, "client", ">idle s"), rows, "Durable subscriptions")


def _groups(found: Status) -> list[RenderableType]:
    rows = (
        (
            row["name"],
            row["durable"],
            ", ".join(row["patterns"]),
            row["order"],
            sum(member["unacked"] for member in row["members"]),
            row["redelivered"],
            ", ".join(f"{member['client']} ({member['unacked']:,})" for member in row["members"]),
        )
        for row in sorted(found.get("groups", ()), key=lambda row: (row["name"] or "", row["durable"] or ""))
    )
    headers = ("group", "durable", "patterns", "order", ">unacked", ">redelivered", "members (unacked)")
    return table(headers, rows, "Groups and manual acknowledgement")


def _peers(found: Status) -> list[RenderableType]:
    rows = (
        (
            row["name"],
            row["address"],
            ("up, on tree" if row["on_tree"] else "up, spare") if row["up"] else "down",
            row["rtt_ms"],
            row["publications_sent"],
            row["problem"],
        )
        for row in found["peers"]
    )
    return table(("peer", "address", "link", ">rtt ms", ">sent", "problem"), rows)


def _limits(found: Status) -> list[RenderableType]:
    rows = (
        (setting, round(row["limit"]) if row["limit"] % 1 == 0 else row["limit"], row["met"])
        for setting, row in found.get("limits", {}).items()
        if row["met"]
    )
    return table(("setting", ">limit", ">times met"), rows, "Limits that have been met")


def _clients(found: Status) -> list[RenderableType]:
    nice = {route["client"]: route["nice"] for route in found["routes"]}
    rows = (
        (
            row["name"],
            row["address"],
            row.get("protocol") if "mqtt" in found else None,
            row.get("key"),
            "away" if row["away"] else row["rtt_ms"],
            _ago(row["last_heard_s"]) if "last_heard_s" in row else None,
            row["queued_bytes"],
            row["missed"],
            nice[row["name"]],
            ", ".join(row["commands"]),
        )
        for row in found["clients"]
    )
    headers = (
        "client",
        "address",
        "protocol",
        "key",
        ">rtt ms",
        ">last heard",
        ">queued",
        ">missed",
        ">nice",
        "serves",
    )
    return table(headers, rows)


def _ago(seconds: float) -> str:
    """Use the largest unit of which at least two have passed."""
    unit, length = next((each for each in TIME_UNITS if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds // length:.0f} {unit} ago"


def _topics(found: Status, rates: dict[str, float]) -> list[RenderableType]:
    rows = (
        (
            row["name"],
            row["published"],
            rates.get(row["name"]),
            row["history"],
            ", ".join(map(_publisher, row["publishers"])),
        )
        for row in found["topics"]
    )
    title = "owned topic" if "ring" in found else "topic"
    return table((title, ">published", ">msg/s", ">history", "publishers"), rows)


def _publisher(row: Status) -> str:
    if row["strength"] is None:
        return str(row["name"])
    return f"{row['name']} (strength {row['strength']}{', owner' if row['owner'] else ''})"


def _routing_table(name: str, rows: list[Status]) -> list[RenderableType]:
    cells = ((row["topic"], row["filter"], row["via"]) for row in rows)
    return table(("topic", "filter", "next hop"), cells, TITLES[name])


def _routes(found: Status) -> list[RenderableType]:
    rows = (
        (
            row["client"],
            row["via"],
            row["link"],
            row["nice"],
            ", ".join(row["hordes"]),
            ", ".join(row["lines"]),
        )
        for row in found["routes"]
    )
    return table(("client", "next hop", "link", ">nice", "hordes", "lines"), rows, "Routes")
