"""Redraws docs/chart.svg and the tables in docs/performance.md from saved results. Needs no GPU.

A section's table goes between the lines <!-- compare:SECTION --> and <!-- /compare -->.
"""

import argparse
import re
from pathlib import Path

from . import chart, tables
from .results import load


def main() -> None:
    parser = argparse.ArgumentParser(prog="compare.publish", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files; later ones win")
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    arguments = parser.parse_args()
    results, page = load(arguments.results), arguments.docs / "performance.md"
    text = page.read_text("utf-8")
    for section, table in tables.by_section(results).items():
        markers = re.search(f"<!-- compare:{section} -->(.*?)<!-- /compare -->", text, re.DOTALL)
        if markers:
            text = f"{text[: markers.start(1)]}\n{table}\n{text[markers.end(1) :]}"
        else:
            print(f"{page} has no <!-- compare:{section} -->, so that table is left out")
    page.write_text(text, "utf-8")
    if any(result.case.section == "dense" for result in results):
        (arguments.docs / "chart.svg").write_text(chart.draw(results), "utf-8")


if __name__ == "__main__":
    main()
