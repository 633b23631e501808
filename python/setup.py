"""Builds the library with the project's Makefile, and puts it in the wheel."""

import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
BUNDLE = "library"  # where a source distribution keeps the C++, which a checkout has one level up
ROOT = HERE / BUNDLE if (HERE / BUNDLE).is_dir() else HERE.parent
SOURCES = ["Makefile", "flash.h", "reference.cpp", "cpu.cpp", "simple.cu", "softmax.cu"]
SOURCES += ["support/**/*", "python/*.cpp", "python/*.h", "python/*.mk"]
LIBRARY = "build/libflash_ref.so"


class SourcesWithLibrary(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        # The tests need the whole checkout.
        super().make_release_tree(base_dir, [f for f in files if not f.startswith("tests/")])
        for path in (path for glob in SOURCES for path in ROOT.glob(glob) if path.is_file()):
            copy = Path(base_dir, BUNDLE, path.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        subprocess.run(["make", LIBRARY], cwd=ROOT, check=True)
        shutil.copy(ROOT / LIBRARY, Path(self.build_lib) / "flash_ref")


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """ctypes loads the library, so the wheel depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r' version = "(.*)";', (ROOT / "flash.h").read_text("utf-8"))[0],
    distclass=BinaryDistribution,
    cmdclass={
        "sdist": SourcesWithLibrary,
        "build_py": BuildWithLibrary,
        "bdist_wheel": WheelForAnyPython,
    },
)
