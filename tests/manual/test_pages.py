"""The manual and the help name only what exists, and keep to their form."""

import re
import shlex

import click
import pytest

from pubsub_udp.cli.main import verbs
from tests.manual.pages import BLOCK, PAGES, ROOT, page, title_of
from tests.verbs import commands

LONGEST_CELL = 160  # characters
every_page = pytest.mark.parametrize("path", PAGES, ids=title_of)


def prose_of(path):
    return BLOCK.sub("", path.read_text())


def links_of(path):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(path))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in found]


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


@every_page
def test_the_text_names_only_verbs_and_flags_that_exist(path):
    spans = re.findall(r"`([^`\n]+)`", prose_of(path))
    is_protocol = path.parent.name == "protocol"  # There the name is a part of texts that are hashed.
    for words in calls("\n".join(each for each in spans if "VERB" not in each and not is_protocol)):
        check_usage(words)
    flags = {flag for command in commands().values() for each in command.params for flag in each.opts}
    named = set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(each for each in spans if "pip " not in each)))
    assert named - flags - {"--help", "--feature"} == set()  # The last is a flag of `tools.soak`.


@every_page
def test_no_table_cell_holds_a_paragraph(path):
    rows = re.findall(r"^\|.*", re.sub(r"\]\([^)]*\)", "]", prose_of(path)), re.MULTILINE)
    assert [cell for row in rows for cell in row.split("|") if len(cell.strip()) > LONGEST_CELL] == []


@every_page
def test_links_lead_somewhere(path):
    for target, anchor in links_of(path):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_the_two_indexes_list_every_page():
    indexes = ROOT / "README.md", ROOT / "docs" / "protocol" / "README.md"
    assert set(PAGES) - {target for each in indexes for target, _ in links_of(each)} == {indexes[0]}


def test_make_draws_every_picture():
    recipe = (ROOT / "Makefile").read_text().partition("\npictures:")[2].partition("\n\n")[0]
    pictures = {each.relative_to(ROOT).as_posix() for each in (ROOT / "docs").rglob("*.png")}
    assert set(re.findall(r"docs/\S+", recipe)) == pictures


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


def test_the_page_of_the_command_line_names_every_verb():
    named = {f"pubsub-udp {each}" for each in re.findall(r"`([\w -]+)`", page("reference/command-line.md"))}
    assert {path for path, each in commands().items() if not isinstance(each, click.Group)} <= named
