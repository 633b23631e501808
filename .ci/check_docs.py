"""Keeps the docs true to the code. Run it after `make`.

In every Markdown file, each relative link must lead to a file, and to a heading if it names one.
In NOTES.md and docs/internals.md, besides:
  - [`name`](file) must be in that file's code, and any other `name` or `file` in the project;
  - a block that opens with "cpp FILE" must be lines of that file, with "// ..." for any left out;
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
PAGES_ON_THE_CODE = (NOTES, ROOT / "docs/internals.md")
SECONDS_A_COMMAND = 30
STATUS_BY_COMMENT = {"": 0, "fails the check": 1, "needs a GPU": 3}

BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\[([^\[\]]*)\]\(([^)\s]+)\)")

# One of each fault, to prove on every run that the check can fail: a text that must pass, and a
# replacement that must make it fail. So a fault cannot outlive the code that it is planted in.
EXCERPT = "```cpp simple.cu\nm = new_m;\n// ...\nP[y][x] = p;\n```"
FAULTS = (
    ("[a file](docs/judge.md)", "judge", "missing"),
    ("[a heading](NOTES.md#papers)", "papers", "missing"),
    ("[`forward_tile`](cpu.cpp)", "cpu.cpp", "flash.cu"),
    ("[`Softmax::absorb`](flash.cu)", "absorb", "missing"),
    ("`forward_tile`", "forward", "missing"),
    ("`attend`", "attend", "FlashAttention"),  # which only comments mention
    ("`simple.cu`", "simple", "missing"),
    (EXCERPT, "new_m", "old_m"),
    (EXCERPT, "m = new_m", "= new_m"),
    (EXCERPT, "// ...\n", ""),
    (EXCERPT, " simple.cu", ""),
    ("```sh\n./flash --version\n```", "version", "missing"),
    ("```sh\n./flash --version\n```", "version", "version  # needs a GPU"),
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


def check_names(page: Path, text: str) -> Findings:
    everywhere = project_files(".h", ".cpp", ".cu", ".cuh")
    for span, file in re.findall(r"`([^`]+)`(?:\]\(([^)#]+))?", BLOCK.sub("", text)):
        if re.fullmatch(r"\w+(::\w+)*", span):
            sources = [page.parent / file] if file else everywhere
            parts = set(span.split("::"))
            found = any(source.is_file() and parts <= names_in(source) for source in sources)
            yield found, f"there is no {span} in {file or 'the source'}"
        elif re.fullmatch(r"[\w./-]+", span):
            yield (ROOT / span).exists(), f"there is no file {span}"


def check_excerpts(text: str) -> Findings:
    def lines(code: str) -> str:
        """Each line between two newlines, with its spacing evened out."""
        return "".join(f"\n{' '.join(line.split())}\n" for line in code.splitlines())

    for opening, body in BLOCK.findall(text):
        language, _, file = opening.partition(" ")
        if language != "cpp":
            continue
        source = lines((ROOT / file).read_text()) if (ROOT / file).is_file() else ""
        pattern = ".*".join(re.escape(run) for run in lines(body).split(lines("// ...")))
        found = re.search(pattern, source, re.DOTALL) is not None
        yield found, f"this is not in {file or 'a file that it names'}:\n{body}"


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
    if page in PAGES_ON_THE_CODE:
        yield from check_names(page, text)
        yield from check_excerpts(text)
        yield from check_commands(text)


def check_the_check() -> Iterator[str]:
    for text, right, wrong in FAULTS:
        if {holds for holds, _ in check_page(NOTES, text)} != {True}:
            yield f"a planted fault no longer matches the project: {text}"
        elif all(holds for holds, _ in check_page(NOTES, text.replace(right, wrong))):
            yield f"the check itself missed a fault: {text.replace(right, wrong)}"


def main() -> int:
    failures = list(check_the_check())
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
