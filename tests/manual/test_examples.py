"""The manual's commands and examples do what it says, and its pictures can be drawn again."""

import json
import re

import pytest
from click.testing import CliRunner
from matplotlib.image import imread

from tests.broker.frontends.mqtt.sites import Site, gaps_of
from tests.browser import BROWSER_MARKS
from tests.manual.pages import BLOCK, PAGES, blocks, page, title_of
from tests.manual.reader import Reader, without_numbers
from tools import screenshot_report

PLAYED = {"sh", "python", "toml", "text"}
# Other tests take these from the pages named here. A block without a language is a diagram.
TESTED_APART = {
    ("reference/command-line.md", "console"),
    ("guides/production.md", "ini"),
    ("reference/spark.md", "py"),
    ("reference/json.md", "json"),
    ("reference/mqtt.md", "json"),
}
WITH_EXAMPLES = [each for each in PAGES if any(blocks(each.read_text(), language) for language in PLAYED)]


@pytest.mark.slow
@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=title_of)
def test_a_reader_can_follow_the_page(path, tmp_path):
    Reader(tmp_path).follow(path.read_text())


@pytest.mark.parametrize(
    "text",
    ["```sh\npubsub-udp pub --no-such-flag\n```", "```sh\necho rain\n```\n```text\nwind\n```"],
    ids=["command", "output"],
)
def test_a_wrong_page_is_noticed(text, tmp_path):
    with pytest.raises(AssertionError):
        Reader(tmp_path).follow(text)


def test_no_kind_of_example_goes_untested():
    found = {(title_of(each), kind) for each in PAGES for kind, _ in BLOCK.findall(each.read_text()) if kind}
    assert {each for each in found if each[1] not in PLAYED} == TESTED_APART


def test_the_terminal_answers_as_the_manual_shows(cli):
    (shown,) = blocks(page("reference/command-line.md"), "console")
    cli.broker()
    result = cli.run("publisher", input="".join(re.findall("publisher> (.*\n)", shown)).encode())
    answers = re.sub("publisher> .*\n", "", shown)
    assert without_numbers(result.stdout.decode()) == without_numbers(answers)


def test_a_gap_reaches_an_mqtt_client_with_the_keys_that_the_manual_shows():
    (shown,) = blocks(page("reference/mqtt.md"), "json")
    site = Site()
    service = site.listener(maximum_packet_size=200)
    site.publish(site.device(), "t/a", bytes(1000))
    assert list(gaps_of(service)[0]) == list(json.loads(shown))


@pytest.mark.parametrize("name", [pytest.param("report.png", marks=BROWSER_MARKS)])
def test_the_picture_of_the_report_can_be_drawn(name, tmp_path):
    result = CliRunner().invoke(screenshot_report.main, [str(tmp_path / name)], catch_exceptions=False)
    height, width, _ = imread(tmp_path / name).shape
    assert (result.exit_code, width) == (0, screenshot_report.WIDTH) and height > 300
