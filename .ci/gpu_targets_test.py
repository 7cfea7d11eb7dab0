#!/usr/bin/env python3
"""Checks which AMD chips each way of asking builds. It only configures.

Usage: gpu_targets_test.py [unittest options]. It needs .ci/gpu-toolchain to have run.
"""

import json
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OPTIONS = (
    f"-C{ROOT}/build-gpu-tools/cache.cmake",
    "-GNinja",
    "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    "-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON",
    "-DBUILD_TESTING=OFF",
    *(f"-DLATENTKV_{name}=OFF" for name in ("CUDA", "BUILD_IO", "BUILD_TOOLS", "INSTALL")),
)
# That cache names Clang 19, which does not know gfx950.
DEFAULT = "gfx90a gfx942 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201"


class ChipsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.build = self.folder / "build"
        self.source = ROOT
        self.log = ""

    def configure(self, *options: str) -> bool:
        first = () if self.build.exists() else OPTIONS
        command = ("cmake", f"-S{self.source}", f"-B{self.build}", *first, *options)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.log = " ".join((done.stdout + done.stderr).split())
        return done.returncode == 0

    def chips(self, *options: str) -> str:
        """The chips on the compiler's command line, which the run-time check must also get."""
        self.assertTrue(self.configure(*options), self.log)
        for entry in json.loads((self.build / "compile_commands.json").read_text()):
            if entry["file"].endswith("backend.hip"):
                chips = " ".join(re.findall(r"--offload-arch=(\S+)", entry["command"]))
                self.assertIn(f'\\"{chips}\\"', entry["command"])
                return chips
        return ""

    def refuses(self, option: str, words: str) -> None:
        self.assertFalse(self.configure(option))
        self.assertIn(words, self.log)

    def pretend_gpus(self, *chips: str) -> str:
        """An option that replaces the program with which Clang lists the machine's GPUs."""
        tool = self.folder / "amdgpu-arch"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo {chip}\n" for chip in chips))
        tool.chmod(0o755)
        cache = (self.build / "CMakeCache.txt").read_text()
        flags = re.findall(r"^CMAKE_HIP_FLAGS:\w+=(.*)", cache, re.MULTILINE)[0]
        return f"-DCMAKE_HIP_FLAGS={flags} --amdgpu-arch-tool={tool}"

    def test_every_configure_honours_every_variable(self) -> None:
        self.assertEqual(self.chips("-DLATENTKV_HIP=AUTO"), DEFAULT)
        self.assertIn("leaving out gfx950,", self.log)
        self.assertEqual(self.chips(), DEFAULT)
        for name in ("GPU_TARGETS", "AMDGPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"):
            self.assertEqual(self.chips(f"-D{name}=gfx1030"), "gfx1030")
            self.assertEqual(self.chips(f"-D{name}=gfx908;gfx1201"), "gfx908 gfx1201")
            self.assertEqual(self.chips(f"-U{name}"), DEFAULT)

    def test_lists_are_joined_unless_the_library_has_its_own(self) -> None:
        self.assertEqual(self.chips("-DAMDGPU_TARGETS=gfx1100"), "gfx1100")
        self.assertEqual(self.chips("-DAMDGPU_TARGETS=gfx90a:xnack+"), "gfx90a:xnack+")
        self.assertEqual(self.chips("-DGPU_TARGETS=gfx942,gfx90a"), "gfx942 gfx90a")
        self.assertEqual(self.chips("-DLATENTKV_HIP_ARCHITECTURES=gfx906"), "gfx906")

    def test_a_chip_that_cannot_be_built_is_not_replaced(self) -> None:
        self.refuses("-DCMAKE_HIP_ARCHITECTURES=gfx9999", "do not know the chip 'gfx9999'")
        self.refuses("-DCMAKE_HIP_ARCHITECTURES=gfx11-generic", "is not one chip")
        self.assertEqual(self.chips("-DLATENTKV_HIP=AUTO"), "")
        self.assertIn("no HIP back end", self.log)

    def test_only_an_inherited_list_may_have_unusable_entries(self) -> None:
        listed = "gfx942;gfx11-generic;amdgcnspirv;gfx9999"
        self.assertEqual(self.chips(f"-DCMAKE_HIP_ARCHITECTURES={listed}"), "gfx942")
        self.assertEqual(self.log.count("skipping a HIP target"), 3)
        self.refuses("-DLATENTKV_HIP_ARCHITECTURES=gfx942;gfx9999", "not know the chip 'gfx9999'")
        self.refuses("-DLATENTKV_HIP_ARCHITECTURES=gfx942;gfx11-generic", "is not one chip")

    def test_native_is_the_machines_chips(self) -> None:
        self.assertEqual(self.chips("-DGPU_TARGETS=gfx942"), "gfx942")
        gpus = self.pretend_gpus("gfx1036", "gfx1201", "gfx1201")
        self.assertEqual(self.chips(gpus, "-DGPU_TARGETS=native"), "gfx1036 gfx1201")
        self.refuses(self.pretend_gpus(), "'native' found no AMD GPU")

    def test_a_parent_projects_guess_does_not_hide_the_request(self) -> None:
        self.source = self.folder
        (self.source / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.22)\n"
            'set(CMAKE_HIP_ARCHITECTURES gfx906 CACHE STRING "")\n'
            "project(parent CXX HIP)\n"
            f'add_subdirectory("{ROOT}" latentkv)\n'
        )
        chips = self.chips("-DLATENTKV_HIP=AUTO", "-DGPU_TARGETS=gfx1200")
        self.assertEqual(chips, "gfx906 gfx1200")


if __name__ == "__main__":
    unittest.main()
