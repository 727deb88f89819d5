"""The command line, its files and its output keep all that cli_*.txt list, and have nothing besides."""

import json
import re
import signal
from dataclasses import fields
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click
import pyarrow as pa
import pytest

from pubsub_udp import blocking
from pubsub_udp.analysis.results import SCHEMAS
from pubsub_udp.broker.keys import Key
from pubsub_udp.broker.status import shortened
from pubsub_udp.cli import exits
from pubsub_udp.cli.main import verbs
from pubsub_udp.cli.topology.case import Case, Party, Publication
from pubsub_udp.runtime.config import KEYS
from tests.analysis.without_spark import report_of
from tests.processes import PATIENCE, wait_for
from tests.released.listings import check, differences
from tests.verbs import commands

BY_NAME = ("attributes", "cut", "network.clients", "peers[].control_sent")  # their keys are data


def of_flags():
    """What a verb requires shares a line, so that a new requirement breaks it."""
    for path, command in commands().items():
        required = (_title(each) for each in command.params if each.required)
        yield f"{path}: requires ({', '.join(required)})"
        for place, each in enumerate(command.params):
            info = each.to_info_dict()
            if isinstance(each, click.Argument):
                number = sum(isinstance(other, click.Argument) for other in command.params[: place + 1])
                yield f"{path}: argument {number} is {_title(each)}"
                names = [_title(each)]
            else:
                names = [*each.opts, *each.secondary_opts]
                takes = "is a switch" if each.is_flag else "takes a value"
                yield from (f"{path}: {name} {takes}" for name in names)
                yield from (f"{path}: {name} is short for {each.opts[-1]}" for name in each.opts[:-1])
                names = each.opts[-1:]
                if not each.is_flag and isinstance(info["default"], int | float | str):
                    yield f"{path}: {names[0]} is {info['default']} by default"
            if each.multiple or each.nargs < 0:
                yield f"{path}: {names[0]} repeats"
            if each.envvar:
                yield f"{path}: {names[0]} comes from ${each.envvar}"
            yield from (f"{path}: {names[0]} may be {choice}" for choice in info["type"].get("choices", ()))
    yield from (f"exit status: {name} is {value}" for name, value in vars(exits).items() if name.isupper())


def _title(parameter):
    if isinstance(parameter, click.Option):
        return parameter.opts[-1]
    return (parameter.metavar or parameter.name.upper()).strip("-. ")


def of_files():
    for key, kind in KEYS.items():
        yield f"broker --config: {key} {kind.__name__}"
    yield from (f"--key-file: {each.name}" for each in fields(Key))
    for part in (Case, Party, Publication):
        yield from (f"demo --topology: {part.__name__.lower()} {name}" for name in part.__struct_fields__)


def keys(value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from keys(each, f"{path}[]")
    elif isinstance(value, dict) and path not in BY_NAME:
        for key, each in value.items():
            yield (inner := f"{path}.{key}" if path else key)
            yield from keys(each, inner)


def of_lines(source, output):
    return [f"{source}: {key}" for line in output.splitlines() for key in keys(json.loads(line))]


def of_broker(cli, broker):
    page = build_opener(ProxyHandler({})).open(broker.said("metrics at "), timeout=PATIENCE).read().decode()
    yield from of_lines("status --json", cli.run("status", "--json", "-b", broker.address).stdout)
    for name, kind in re.findall(r"^# TYPE (pubsub_udp_\w+) (\w+)", page, re.MULTILINE):
        yield f"broker --metrics: {name} {kind}"
    for name, labels in re.findall(r"^(pubsub_udp_\w+)\{(.*)\}", page, re.MULTILINE):
        yield from (f"broker --metrics: {name} by {label}" for label in re.findall(r'(\w+)="[^"]*"', labels))


def of_network(cli):
    root = cli.broker("--name=a", "--routing=rendezvous", "--metrics=127.0.0.1:0")
    leaf = cli.broker("--name=b", "--routing=rendezvous", "--peer", root.address)
    with blocking.connect(root.address) as client:
        wait_for(
            lambda: client.status()["network"]["ready"] and client.status()["network"]["links"], "a link"
        )
        trace = cli.start("trace", "--json", "-b", root.address)
        trace.said("tracing")
        sub = cli.sub("t", "--where", "p > 1", "--json", "-C2", "-b", leaf.address)
        client.advertise("t", "p = *", strength=1)
        for payload, price in ((b"for nobody", 0), (b"text", 2), (b"\xff", 3)):
            client.publish("t", payload, {"p": price})
            client.flush()
        assert sub.wait() == 0
        yield from of_lines("sub --json", sub.output)
        with client.subscribe("$clients/#") as events, blocking.connect(root.address):
            yield from of_lines("sub $clients/#", events.receive(PATIENCE).payload)
            yield from of_broker(cli, root)
        wait_for(lambda: b'"removed"' in trace.output, "the subscription's end")
        assert trace.signal(signal.SIGTERM).wait() == 0
        yield from of_lines("trace --json", trace.output)


def of_ring(cli, folder):
    member = cli.broker("--routing=ring", "--store", folder, "--metrics=127.0.0.1:0")
    assert cli.run("sub", "t", "--durable", "reader", "-W0").returncode == 0
    yield from of_lines("durable list --json", cli.run("durable", "list", "--json").stdout)
    yield from of_broker(cli, member)
    assert member.signal(signal.SIGTERM).wait() == 0
    yield from of_lines("store check --json", cli.run("store", "check", "--json", folder).stdout)


def of_lone_broker(cli):
    broker = cli.broker()
    with blocking.connect(broker.address) as client:
        client.advertise("t")
        yield from of_lines("status --json", cli.run("status", "--json").stdout)
        yield from of_lines("status --json", json.dumps(shortened(client.status(), 1)))  # as if over 16 MiB
    relay = cli.relay(broker.address, "--json")
    yield from of_lines("bench --json", cli.run("bench", "-n10", "--json").stdout)
    assert relay.signal(signal.SIGTERM).wait() == 0
    yield from of_lines("relay --json", relay.output)


def columns(kind, path):
    if pa.types.is_list(kind):
        yield from columns(kind.value_type, f"{path}[]")
    elif pa.types.is_struct(kind):
        for each in kind:
            yield from columns(each.type, f"{path}.{each.name}")
    else:
        yield f"{path} {kind}"


def of_analysis():
    """No one capture fills every table, so the rows' keys come from the schemas, which real rows must fit."""
    report = report_of(Path(__file__).parents[2] / "pcaps" / "lossy.pcap", interval=1)
    for name, schema in SCHEMAS.items():
        assert all(set(row) == set(schema.names) for row in report[name])
        yield from columns(pa.struct(schema), f"analyze --json: {name}[]")
    yield from of_lines("analyze --json", json.dumps(report | dict.fromkeys(SCHEMAS)))


def test_the_flags_are_as_listed():
    check("cli_flags.txt", of_flags())


def test_the_keys_of_files_are_as_listed():
    check("cli_files.txt", of_files())


def test_the_keys_of_real_output_are_as_listed(cli, tmp_path):
    check("cli_output.txt", [*of_network(cli), *of_ring(cli, tmp_path / "store"), *of_lone_broker(cli)])


def test_the_keys_of_the_analysis_are_as_listed():
    check("cli_analysis.txt", of_analysis())


@pytest.mark.parametrize(
    ("removed", "added", "broken", "new"),
    [
        ("", [click.Option(["--force"], is_flag=True)], [], ["--force is a switch"]),
        ("classic", [], ["--classic is a switch"], []),
        (
            "",
            [click.Option(["--why"], required=True)],
            ["requires (CLIENT)"],
            ["--why takes a value", "requires (CLIENT, --why)"],
        ),
        (
            "nice",
            [click.Option(["--nice"], default=1)],
            ["--nice is 0 by default"],
            ["--nice is 1 by default"],
        ),
    ],
    ids=["added", "removed", "required", "default"],
)
def test_a_change_of_a_flag_is_caught(monkeypatch, removed, added, broken, new):
    evict = verbs.get_command(None, "evict")
    monkeypatch.setattr(evict, "params", [*(each for each in evict.params if each.name != removed), *added])
    expected = tuple([f"pubsub-udp evict: {line}" for line in lines] for lines in (broken, new))
    assert differences("cli_flags.txt", of_flags()) == expected


def test_a_key_that_a_file_no_longer_takes_is_caught(monkeypatch):
    monkeypatch.delitem(KEYS, "grace")
    with pytest.raises(AssertionError, match=r"no longer hold:\s+broker --config: grace float"):
        check("cli_files.txt", of_files())
