"""The HTML report in Chromium."""

import pytest

from pubsub_udp.analysis.output.folder import write_folder
from tests.analysis.documents import HOSTILE_NAMES
from tests.analysis.staged import Stage
from tests.analysis.without_spark import report_of
from tests.browser import BROWSER_MARKS, chromium

CROWD = 1000

pytestmark = BROWSER_MARKS


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    stage = Stage({"pub": 0.01, "sub": 0.01, "sub2": 0.01}, traffic="steady", seconds=12)
    stage.outage("sub", 4, 3)
    return report_of(*stage.play().files(tmp_path_factory.mktemp("capture")), interval="auto", plots=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def opened(browser, report, folder):
    """Return the page, once it has loaded with no error and no request for anything else."""
    page, surprises = browser.new_page(viewport={"width": 1200, "height": 800}), []
    for event in ("dialog", "pageerror", "console", "request"):
        page.on(event, surprises.append)
    page.goto(url := write_folder(report, folder).as_uri())
    assert [getattr(each, "url", each) for each in surprises] == [url]
    return page


def renamed(report, names):
    """Return the report with a copy of its subscriber that had the outage for each name."""
    (verdict,), worst = report["verdicts"], report["subscribers"][0]
    (timeline,) = (row for row in report["timelines"] if row["link"] == "sub")
    return report | {
        "verdicts": [
            verdict | {"client": n, "link": n, "text": n, "rank": rank} for rank, n in enumerate(names, 1)
        ],
        "subscribers": [worst | {"client": name} for name in names],
        "timelines": [timeline | {"link": name} for name in names],
        "events": [report["events"][-1] | {"client": name} for name in names],
    }


def assert_leads_to_its_charts(page, rank, name):
    page.locator(f"#verdict-{rank}").get_by_role("link").click()
    section = page.locator(":target")
    assert name in section.locator("h3").inner_text()
    assert 0 <= section.bounding_box()["y"] < 800
    assert section.locator("svg rect").count() == 3
    assert all(each.bounding_box()["width"] > 50 for each in section.locator("path.to_client").all())


def test_the_page_opens_with_the_verdict_and_a_click_leads_to_its_link_and_period(browser, report, tmp_path):
    page = opened(browser, report, tmp_path)
    assert page.locator("h2").first.inner_text() == "Verdicts"
    assert 'Outage: "sub", both ways' in page.locator("#verdict-1").inner_text()
    assert_leads_to_its_charts(page, 1, "sub")
    assert page.locator("#time-sequence").evaluate("image => image.naturalWidth") > 500
    assert {mark["event"] for mark in report["time_sequence"]} >= {"sent", "resent", "acknowledged"}


def test_names_stay_text(browser, report, tmp_path):
    page = opened(browser, renamed(report, HOSTILE_NAMES), tmp_path)
    assert page.locator("script, [onerror]").count() == 0
    for rank, name in enumerate(HOSTILE_NAMES, 1):
        assert_leads_to_its_charts(page, rank, name)


def test_a_thousand_clients_leave_the_page_short_and_each_within_reach(browser, report, tmp_path):
    page = opened(browser, renamed(report, [f"probe-{n}" for n in range(1, CROWD + 1)]), tmp_path)
    height, width = page.evaluate("[document.body.scrollHeight, document.documentElement.scrollWidth]")
    assert height < 12 * 800 and width <= 1200
    page.get_by_text("994 more verdicts").click()
    assert_leads_to_its_charts(page, CROWD, f"probe-{CROWD}")
