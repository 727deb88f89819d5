"""These functions draw a broker's view of its network or ring, in Graphviz's DOT language."""

from itertools import pairwise
from typing import Any

from pubsub_udp.cli.status_tables import ring_counts
from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.text import printable
from pubsub_udp.wire.ring import RingMember


def draw_network(status: dict[str, Any]) -> str:
    """Draw the network. Nodes are numbered, since a client may have a broker's name."""
    network = status["network"]
    down = [peer["name"] for peer in status["peers"] if not peer["up"]]
    out_of_reach = [name for name in [*down, *network["awaited"]] if name not in network["brokers"]]
    nodes = {name: f"b{n}" for n, name in enumerate(dict.fromkeys([*network["brokers"], *out_of_reach]))}
    lines = []
    for name, node in nodes.items():
        role = "rendezvous" if "rendezvous" in network else "root"
        label = _label(name, f"({role})") if name == network["root"] else _label(name)
        look = "style=dashed, color=red" if name in out_of_reach else "style=filled, fillcolor=lightblue"
        lines.append(f"{node} [label={label}, {look}{', penwidth=2' if name == status['name'] else ''}]")
    for link in network["links"]:
        one, other = (nodes[name] for name in link["between"])
        look = "penwidth=2" if link["on_tree"] else 'style=dashed, color=gray50, label=" spare"'
        lines.append(f"{one} -- {other} [{look}]")
    lines += (
        f'{nodes[status["name"]]} -- {nodes[name]} [style=dotted, color=red, label=" down"]' for name in down
    )
    for number, (client, broker) in enumerate(sorted(network["clients"].items())):
        if broker in nodes:  # While the tree changes, a route can outlast its broker.
            lines.append(f"c{number} [label={_label(client)}, shape=ellipse]")
            lines.append(f"{nodes[broker]} -- c{number} [color=gray50]")
    return _graph("network", lines)


def draw_ring(status: dict[str, Any]) -> str:
    """Draw the members in the ring's order. A member knows only its own clients and topics."""
    ring, own = status["ring"], status["name"]
    down = [peer["name"] for peer in status["peers"] if not peer["up"]]
    circle = _in_circle_order(ring["members"])
    nodes = {name: f"b{n}" for n, name in enumerate(dict.fromkeys([*circle, own, *down]))}
    lines = ["layout=circo"]
    for name, node in nodes.items():
        notes = [] if name in circle else ["(not a member)"]
        if name == own:
            notes.append("owns {:,}, backs up {:,}".format(*ring_counts(status)))
        look = "style=dashed, color=red" if name in down else "style=filled, fillcolor=lightblue"
        lines.append(f"{node} [label={_label(name, *notes)}, {look}{', penwidth=2' if name == own else ''}]")
    sides = pairwise([*circle, circle[0]] if len(circle) > 2 else circle)
    lines += (f"{nodes[one]} -- {nodes[other]} [penwidth=2]" for one, other in sides)
    for number, client in enumerate(sorted(row["name"] for row in status["clients"])):
        lines.append(f"c{number} [label={_label(client)}, shape=ellipse]")
        lines.append(f"{nodes[own]} -- c{number} [color=gray50]")
    return _graph("ring", lines)


def _in_circle_order(names: list[str]) -> list[str]:
    placement = ConsistentHash([RingMember(name, 0, "", 0, False) for name in names], 1)
    circle = names[:1]
    while len(circle) < len(names):
        circle.append(placement.neighbours(circle[-1])[1])
    return circle


def _graph(name: str, lines: list[str]) -> str:
    defaults = ['node [fontname="sans-serif", shape=box]', 'edge [fontname="sans-serif", fontsize=10]']
    return f"graph {name} {{\n" + "".join(f"  {line};\n" for line in [*defaults, *lines]) + "}\n"


def _label(*lines: str) -> str:
    """Escape a label, in which Graphviz reads both backslash escapes and HTML entities."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
