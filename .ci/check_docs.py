"""Keeps the docs true to the code. Run it after `make`.

In every Markdown file, each relative link must lead to a file, and to a heading if it names one.
In NOTES.md, besides:
  - [`name`](file) must be in that file's code, and any other `name` or `file` in the project;
  - each line of an `sh` block is run, with no GPU, and must exit as its comment says.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NOTES = ROOT / "NOTES.md"
SECONDS_A_COMMAND = 30
STATUS_BY_COMMENT = {"": 0, "fails the check": 1, "needs a GPU": 3}

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\[([^\[\]]*)\]\(([^)\s]+)\)")

# One of each fault, to prove on every run that the check can fail.
FAULTS = (
    "[a missing file](docs/missing.md)",
    "[a missing heading](NOTES.md#missing)",
    "[`forward_tile`](support/gpu/forward.cu)",
    "[`OnlineSoftmax::missing`](support/gpu/online_softmax.cuh)",
    "`missing_function`",
    "`FlashAttention`, which only comments mention",
    "`missing.cu`",
    "```sh\n./flash --missing\n```",
    "```sh\n./flash --version  # needs a GPU\n```",
)

Findings = Iterator[tuple[bool, str]]  # whether a claim holds, and what to say if it does not


def project_files(*suffixes: str) -> list[Path]:
    def is_ours(path: Path) -> bool:
        return not any(part == "build" or part[0] == "." for part in path.relative_to(ROOT).parts)

    return sorted(path for suffix in suffixes for path in ROOT.rglob(f"*{suffix}") if is_ours(path))


@cache
def names_in(source: Path) -> set[str]:
    """The identifiers of a C++ file, outside its comments and strings."""
    return set(re.findall(r"\w+", re.sub(r'//.*|"(\\.|[^"\\\n])*"', "", source.read_text())))


def anchors_in(page: Path) -> set[str]:
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_links(page: Path, text: str) -> Findings:
    for _, target in LINK.findall(re.sub(r"`[^`]*`", "", BLOCK.sub("", text))):
        if re.match(r"\w+:", target):
            continue
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        yield file.exists(), f"the link to {target} leads nowhere"
        if anchor and file.exists() and file.suffix == ".md":
            yield anchor in anchors_in(file), f"the link to {target} finds no such heading"


def check_names(text: str) -> Findings:
    everywhere = project_files(".h", ".cpp", ".cu", ".cuh")
    for span, file in re.findall(r"`([^`]+)`(?:\]\(([^)#]+))?", BLOCK.sub("", text)):
        if re.fullmatch(r"\w+(::\w+)*", span):
            sources = [ROOT / file] if file else everywhere
            parts = set(span.split("::"))
            found = any(source.is_file() and parts <= names_in(source) for source in sources)
            yield found, f"there is no {span} in {file or 'the source'}"
        elif re.fullmatch(r"[\w./-]+", span):
            yield (ROOT / span).exists(), f"there is no file {span}"


def check_commands(text: str) -> Findings:
    script = "".join(body for language, body in BLOCK.findall(text) if language == "sh")
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for line in script.splitlines():
        command, _, comment = line.partition("#")
        expected = STATUS_BY_COMMENT.get(comment.strip(), 0)
        limited = ["timeout", str(SECONDS_A_COMMAND), "sh", "-c", command]
        run = subprocess.run(limited, cwd=ROOT, env=no_gpu, capture_output=True, text=True)
        outcome = f"{command.strip()} exited with {run.returncode}, not {expected}. {run.stderr}"
        yield run.returncode == expected, outcome.strip()


def check_page(page: Path, text: str) -> Findings:
    yield from check_links(page, text)
    if page == NOTES:
        yield from check_names(text)
        yield from check_commands(text)


def main() -> int:
    failures = [
        f"the check itself missed a fault: {fault}"
        for fault in FAULTS
        if all(holds for holds, _ in check_page(NOTES, fault))
    ]
    passed = 0
    for page in sorted({NOTES, *project_files(".md")}):
        for holds, complaint in check_page(page, page.read_text()):
            if holds:
                passed += 1
            else:
                failures.append(f"{page.relative_to(ROOT)}: {complaint}")
    print(*failures, f"{passed} passed, {len(failures)} failed", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
