"""Draw the manual's picture of the HTML report, from the sample capture of an incident."""

from pathlib import Path
from tempfile import TemporaryDirectory

import click

from pubsub_udp import analysis
from tests.browser import chromium

CAPTURE = Path(__file__).parents[1] / "pcaps" / "incident.pcap.gz"
WIDTH = 1000


@click.command(help=__doc__)
@click.argument("picture", type=click.Path(dir_okay=False, path_type=Path))
def main(picture: Path) -> None:
    with TemporaryDirectory() as folder, chromium() as browser:
        analysis.write_folder(analysis.analyze([CAPTURE], interval="auto", plots=True), folder)
        page = browser.new_page(viewport={"width": WIDTH, "height": WIDTH})
        page.goto(Path(folder, "report.html").as_uri())
        plot = page.locator("svg").first.bounding_box()  # The picture ends below the first plot.
        area = {"x": 0, "y": 0, "width": WIDTH, "height": plot["y"] + plot["height"]}
        page.screenshot(path=picture, full_page=True, clip=area)


if __name__ == "__main__":
    main()
