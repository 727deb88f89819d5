"""The manual's examples run, and it names every flag."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import click
import pytest

from pubsub_udp.cli.main import verbs
from pubsub_udp.runtime.config import read_config
from tests.processes import COMMAND, PATIENCE, free_address, wait_for
from tests.verbs import commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Shell lines that install, or need Spark, other hosts or another program, are only checked for their flags.
ELSEWHERE = (
    "analysis.md",
    "captures.md",
    "late-or-missing.md",
    "report.md",
    "ring-on-several-hosts.md",
    "wireshark.md",
)
PLAYED = [page for page in PAGES if page.name not in ELSEWHERE]
NOT_PLAYED = re.compile(r"\b(make|pip|tcpdump|venv|pubsub-udp (analyze|demo))\b")
READY = {"broker": "listening on ", "relay": "listening on ", "sub": "subscribed to ", "serve": "serving "}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(language, pages=PAGES):
    return [pytest.param(code, id=page.name) for page in pages for code in blocks(page, language)]


def calls(text):
    """The arguments of each `pubsub-udp` in lines of shell."""
    found = re.findall(
        r"""(?:^|\| |/)[ $]*pubsub-udp ((?:'[^']*'|"[^"]*"|[^|>&;#\n])*)""", text, re.MULTILINE
    )
    return [shlex.split(each) for each in found]


def check_usage(words):
    command = verbs
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.get_command(None, words[0]), words[1:]
        assert command, "no such verb"
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    own = words[: words.index("--")] if "--" in words else words
    assert {word.partition("=")[0] for word in own if re.match("--?[a-zA-Z]", word)} <= {*flags, "--help"}


@pytest.mark.parametrize("code", [each for each in examples("python") if "spark" not in each.values[0]])
def test_a_python_example_runs(code, tmp_path, cli):
    """Those with Spark need the reader's own session."""
    if "blocking" in code:
        cli.broker()
    (tmp_path / "pcaps").symlink_to(ROOT / "pcaps")
    command = [sys.executable, "-c", code, "pcaps/lossy.pcap"]
    result = subprocess.run(command, capture_output=True, timeout=PATIENCE, cwd=tmp_path, env=cli.environment)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout


@pytest.mark.parametrize("script", [each for each in examples("sh", PLAYED) if calls(each.values[0])])
def test_a_shell_example_runs(script, tmp_path, cli, monkeypatch):
    """A verb that runs until it is stopped gets a terminal of its own, and each port is a free one."""
    monkeypatch.chdir(tmp_path)
    for name in ("image.bin", "app.log"):
        Path(name).write_text("some\nlines\n")
    addresses = defaultdict(free_address)
    default = cli.environment["PUBSUB_UDP_BROKER"] = addresses["50003"]
    if "pubsub-udp broker" not in script:
        cli.broker(listen=default)
    if "mosquitto_" in script and not shutil.which("mosquitto_pub"):
        pytest.skip("needs mosquitto-clients")
    script = re.sub(r"[\d.]+:(500\d\d|188\d|8083)", lambda found: addresses[found[1]], script).replace(
        "tail -f", "cat"
    )
    terminals = []
    for line in (line for line in script.splitlines() if not NOT_PLAYED.search(line)):
        verb, *words = calls(line)[0] if line.startswith("pubsub-udp ") else [None]
        if verb in READY and "-W" not in words:
            terminals.append((verb, cli.start(verb, *["--listen", default] * (verb == "broker"), *words)))
            terminals[-1][1].said(READY[verb])
            continue
        shell = ["sh", "-ec", line.replace("pubsub-udp ", f"{shlex.join(COMMAND)} ")]
        result = subprocess.run(
            shell, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE, env=cli.environment
        )
        assert result.returncode == 0, (line, result.stderr)
    for verb, running in reversed(terminals):
        if verb == "sub" and re.search("pubsub-udp pub |mosquitto_pub ", script):
            wait_for(lambda running=running: running.output, "the published message")
        if verb == "sub" and "-C" in running.process.args and running.output:
            assert running.wait() == 0
        assert running.signal(signal.SIGTERM).wait() == 0


def test_the_terminal_answers_as_the_manual_shows(cli):
    def without_times(text):
        return re.sub(r"[\d.]+ ms", "", text)

    manual = (ROOT / "docs" / "command-line.md").read_text()
    shown = re.search(r"```\n(publisher> .*?)```", manual, re.DOTALL)[1]
    cli.broker()
    result = cli.run("publisher", input="".join(re.findall("publisher> (.*\n)", shown)).encode())
    assert without_times(result.stdout.decode()) == without_times(re.sub("publisher> .*\n", "", shown))


@pytest.mark.parametrize("text", [each for each in examples("toml") if "listen = " in each.values[0]])
def test_a_configuration_example_is_accepted(text, tmp_path):
    (tmp_path / "broker.toml").write_text(text)
    assert read_config(tmp_path / "broker.toml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_examples_use_only_verbs_and_flags_that_exist(page):
    for words in calls("".join(blocks(page, "sh"))):
        check_usage(words)


@pytest.mark.parametrize("command", commands().values(), ids=list(commands()))
def test_a_help_has_an_example_and_explains_each_flag(command):
    example = command.help.partition("Example")[2].replace("$(pubsub-udp", "\npubsub-udp").replace(')"', "")
    assert calls(example)
    for words in calls(example):
        check_usage(words)
    assert [each.name for each in command.params if isinstance(each, click.Option) and not each.help] == []


def test_the_list_of_verbs_cuts_no_summary_short(cli):
    listed = cli.run("--help").stdout.decode().partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in listed] == verbs.list_commands(None)
    assert [line for line in listed if line.endswith("...")] == []


def test_the_page_of_the_command_line_names_every_verb_and_flag():
    named = set(re.findall(r"[\w-]+", (ROOT / "docs" / "command-line.md").read_text()))
    options = [
        each for command in commands().values() for each in command.params if isinstance(each, click.Option)
    ]
    wanted = {command.name for command in commands().values()} | {
        flag for each in options for flag in each.opts
    }
    assert wanted - named == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
