"""The Makefile: how many jobs it runs, what it prints, and what it builds with each toolchain.

Most of these build a copy with empty sources, in which the compilers and nvidia-smi are scripts.
"""

import os
import re
import shutil
import subprocess
from itertools import groupby
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CORES = len(os.sched_getaffinity(0))
KNOWN_CARDS = {
    "11.8": "50 61 70 75 80 86 89 90",
    "12.0": "50 61 70 75 80 86 89 90",
    "12.4": "50 61 70 75 80 86 89 90",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}

# A compiler writes a script that does nothing, and holds its own arguments and those of make.
COMPILER = """
for word; do [ "$last" = -o ] && output=$word; last=$word; done
[ "${output:-/dev/null}" = /dev/null ] && exit
echo "# $* MAKEFLAGS=$MAKEFLAGS" > "$output" && chmod +x "$output"
"""
NVCC = """
case $1 in
  --version) echo "Cuda compilation tools, release $RELEASE, V$RELEASE.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' $KNOWN ;;
  *) echo "$PTXAS_SAYS" | grep . >&2 ;;
esac
"""
NVIDIA_SMI = """[ -n "$CARDS" ] && printf '%s\\n' $CARDS || echo 'No devices were found'"""


@pytest.fixture
def make(tmp_path):
    def copy(source, target):
        is_kept = source.endswith(("Makefile", ".mk", ".sh"))
        return shutil.copy(source, target) if is_kept else Path(target).touch()

    ignored = shutil.ignore_patterns(".*", "build", "flash")
    shutil.copytree(ROOT, tmp_path, ignore=ignored, copy_function=copy, dirs_exist_ok=True)
    (tmp_path / "bin").mkdir()
    for name, body in {"g++": COMPILER, "nvcc": NVCC + COMPILER, "nvidia-smi": NVIDIA_SMI}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(arguments="", nvcc="13.0", cards="", **environment):
        environment |= {"RELEASE": nvcc, "KNOWN": KNOWN_CARDS[nvcc], "CARDS": cards}
        environment["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
        command = ["make", *arguments.split()]
        options = {"capture_output": True, "text": True, "check": True}
        return subprocess.run(command, cwd=tmp_path, env=environment, **options)

    return run


@pytest.mark.parametrize(
    ("arguments", "environment", "jobs"),
    [
        ("", {}, CORES),
        ("", {"OMP_NUM_THREADS": "1", "MAKEFLAGS": "BUILD=build/major"}, CORES),
        ("clean all", {}, CORES),
        ("-j1", {}, 1),
        ("-j7", {}, 7),
        ("", {"MAKEFLAGS": "-j1"}, 1),
        ("", {"MAKEFLAGS": "-k --jobs=7"}, 7),
        ("", {"GNUMAKEFLAGS": "-kj7"}, 7),
        ("-f parent.mk", {}, CORES),
        ("-f parent.mk -j1", {}, 1),
        ("-f parent.mk -j7", {}, 7),
    ],
)
def test_jobs(make, tmp_path, arguments, environment, jobs):
    (tmp_path / "parent.mk").write_text("child:\n\t$(MAKE) -f Makefile\n")
    assert make(f"{arguments} library= cli=", **environment).stderr == ""
    assert re.findall(r" -j(\d+)", (tmp_path / "flash").read_text()) == [str(jobs)]


def test_one_line_for_each_file_and_the_slowest_first(make):
    lines = [line.split() for line in make("-j1").stdout.splitlines()]
    assert len(lines) == len({(tool, file) for tool, file in lines})
    assert [tool for tool, _ in groupby(tool for tool, _ in lines)][:2] == ["nvcc", "c++"]
    assert (Path(lines[0][1]).parent.name, lines[-1]) == ("hopper", ["link", "build/flash"])
    assert make().stdout == ""
    assert make("-s clean all").stdout == ""
    assert "-c main.cpp -o build/main.cpp.o" in make("V=1 clean all").stdout


def test_clean_keeps_its_place_among_the_goals(make, tmp_path):
    everything = sorted(make().stdout.splitlines())
    (tmp_path / "build/stale").touch()
    assert sorted(make("clean all").stdout.splitlines()) == everything
    assert (tmp_path / "flash").exists()
    assert not (tmp_path / "build/stale").exists()
    (tmp_path / "main.cpp").touch()
    make("all clean")
    assert not (tmp_path / "flash").exists()
    assert not (tmp_path / "build").exists()


def test_the_users_files_at_the_root_are_ignored(make, tmp_path):
    for name in "my.cu", "my.cpp", "my.h", "my.cuh", "test.cpp", "all.cpp":
        (tmp_path / name).touch()
    commands = make("-n V=1 all test format lint check-headers install python").stdout
    assert " simple.cu " in commands
    assert not re.findall(r"my\.[ch]|[^/_](?:test|all)\.cpp", commands)
    assert [
        line for line in commands.splitlines() if " -I. " in line and "examples/" not in line
    ] == []


@pytest.mark.parametrize(
    ("nvcc", "cards", "codes", "hopper", "notice"),
    [
        ("13.0", "", "compute_80", True, None),
        ("13.0", "9.0", "sm_90a", True, None),
        ("13.0", "12.0 7.5 7.5", "sm_120 sm_75", False, None),
        ("13.0", "7.0", "compute_80", True, "sm_70 is older than sm_75, so flash will use the CPU"),
        ("12.4", "7.0", "compute_80", True, "sm_70 is older than sm_75, so flash will use the CPU"),
        ("13.0", "6.1 8.9", "sm_89", False, "sm_61 is older than sm_75"),
        ("13.0", "13.0", "compute_121", False, "does not know sm_130"),
        ("12.4", "12.0", "compute_90", False, "nvcc 12.4 does not know sm_120"),
        ("12.4", "9.0", "sm_90a", True, None),
        ("12.0", "8.6", "sm_86", False, None),
        ("12.0", "9.0", "sm_90a", False, "an H100 will use the cuda back end"),
        ("12.0", "", "compute_80", False, "an H100 will use the cuda back end"),
    ],
)
def test_cards_and_toolkits(make, tmp_path, nvcc, cards, codes, hopper, notice):
    said = make("cli= emulator=", nvcc=nvcc, cards=cards).stderr.splitlines()
    assert [notice in line for line in said] == ([True] if notice else [])
    assert (
        re.findall(r",code=(\w+)", (tmp_path / "build/support/gpu/forward.cu.o").read_text())
        == codes.split()
    )
    assert ("support/hopper/forward.cu.o" in (tmp_path / "flash").read_text()) == hopper
    assert ("-DFLASH_HOPPER" in (tmp_path / "build/main.cpp.o").read_text()) == hopper


def test_a_chosen_architecture_needs_no_notice(make, tmp_path):
    assert make("ARCH=86 cli=", cards="7.0").stderr == ""
    assert "code=sm_86" in (tmp_path / "build/support/gpu/forward.cu.o").read_text()


def test_cuda_11_builds_for_the_cpu(make, tmp_path):
    assert "will run on the CPU" in make("NVCC=nvcc", nvcc="11.8", cards="8.6").stderr
    assert "-DFLASH_CUDA" not in (tmp_path / "build/main.cpp.o").read_text()
    assert not (tmp_path / "build/support/gpu/forward.cu.o").exists()


def test_serialised_wgmma_is_a_warning(make):
    report = "ptxas info    : (C7510) Potential Performance Loss: wgmma is serialized"
    assert report in make(PTXAS_SAYS=report).stderr
    with pytest.raises(subprocess.CalledProcessError):
        make("WERROR=1", PTXAS_SAYS=report)


V100 = """
#include <cuda_runtime_api.h>
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) { return *p = {"V100"}, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 7 : 0;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = 96 << 10;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = 80;
  return cudaSuccess;
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_beside_a_v100_the_program_uses_the_cpu(tmp_path):
    """Links the real program to a CUDA runtime that describes such a card."""
    program = tmp_path / "flash"
    program.with_suffix(".cpp").write_text(V100)
    rule = f"{program}: {program}.cpp $(library) $(call objects,main.cpp) $(cli)\n"
    rule += "\t$(link) $(cuda_flags) -Wl,--allow-multiple-definition\n"
    command = "make", "-f", "Makefile", "-f", "-", program
    subprocess.run(command, input=rule, text=True, cwd=ROOT, check=True)

    job = program, "--seq", "64", "--iters", "0"
    report = subprocess.check_output(job, text=True)
    assert re.search(r"back end +cpu .*sm_70", report)
    refusal = subprocess.run([*job, "--backend", "cuda"], capture_output=True, text=True)
    assert refusal.returncode == 3
    assert "sm_75" in refusal.stderr
