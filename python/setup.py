"""Builds the library with the project's Makefile, and puts it in the wheel."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent
LIBRARY = "build/libflash_ref.so"


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        subprocess.run(["make", f"-j{os.cpu_count()}", LIBRARY], cwd=ROOT, check=True)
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
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
)
