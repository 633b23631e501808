"""Makes docs/chart.png and the tables in docs/performance.md from docs/times.csv. Needs no GPU.

A section's table goes between the lines <!-- compare:SECTION --> and <!-- /compare -->.
"""

import argparse
import re
from pathlib import Path

from . import chart, tables, times


def publish(record: Path, runs: list[Path]) -> None:
    lines, page = times.load(record, *runs), record.with_name("performance.md")
    text = page.read_text("utf-8")
    for section, table in tables.all_tables(lines).items():
        markers = re.search(f"<!-- compare:{section} -->(.*?)<!-- /compare -->", text, re.DOTALL)
        if not markers:
            raise SystemExit(f"{page} has no <!-- compare:{section} --> to hold that table")
        text = f"{text[: markers.start(1)]}\n{table}\n{text[markers.end(1) :]}"
    times.save(lines, record)
    page.write_text(text, "utf-8")
    chart.draw(tables.by_section(lines)["dense"], record.with_name("chart.png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="CSV files to merge into it first")
    publish(times.PUBLISHED, parser.parse_args().runs)
