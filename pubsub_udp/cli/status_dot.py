"""A broker's view of its network, in Graphviz's DOT language."""

from typing import Any

from pubsub_udp.cli.text import printable


def draw_network(status: dict[str, Any]) -> str:
    """Nodes are numbered, since a client may have a broker's name."""
    network = status["network"]
    down = [peer["name"] for peer in status["peers"] if not peer["up"]]
    out_of_reach = [name for name in [*down, *network["awaited"]] if name not in network["brokers"]]
    nodes = {name: f"b{n}" for n, name in enumerate(dict.fromkeys([*network["brokers"], *out_of_reach]))}
    lines = ['node [fontname="sans-serif", shape=box]', 'edge [fontname="sans-serif", fontsize=10]']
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
        if broker in nodes:  # while the tree changes, a route can outlast its broker
            lines.append(f"c{number} [label={_label(client)}, shape=ellipse]")
            lines.append(f"{nodes[broker]} -- c{number} [color=gray50]")
    return "graph network {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    """Graphviz reads both backslash escapes and HTML entities in a label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
