"""Compiles each `*_kernels.py` module with Cython, when the wheel is built.

The extensions use Python's stable ABI and no NumPy header, so one build serves every supported
version of both. They are written beside their sources, where an editable install finds them.
"""

import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import CCompilerError

ROOT = Path(__file__).parent
SOURCE_DIRECTORIES = ("hw", "models")
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "initializedcheck": False,
    "cdivision": True,
    "infer_types": True,
    "auto_pickle": False,
}
# Reassociation lets sums vectorise. Unlike -ffast-math, these flags preserve NaN and infinity.
COMPILER_FLAGS = [
    "-O3",
    "-g0",
    "-funroll-loops",
    "-fassociative-math",
    "-fno-signed-zeros",
    "-fno-trapping-math",
    "-fno-math-errno",
]


def build_kernel(source: Path, source_directory: Path) -> Path:
    """Compile `source`, which is imported from `source_directory`, and return the extension."""
    name = ".".join(source.relative_to(source_directory).with_suffix("").parts)
    extension = Extension(
        name,
        [str(source)],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=COMPILER_FLAGS,
        py_limited_api=True,
    )
    with tempfile.TemporaryDirectory() as build_directory:
        modules = cythonize(
            extension,
            build_dir=build_directory,
            include_path=[str(source_directory)],
            compiler_directives=DIRECTIVES,
            quiet=True,
        )
        command = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
        command.build_lib, command.build_temp = str(source_directory), build_directory
        command.force = True
        command.ensure_finalized()
        try:
            command.run()
        except CCompilerError as error:
            raise SystemExit(
                f"error: cannot compile {source.name}: pdaf needs a C compiler and Python's "
                "headers; on Debian, run `sudo apt install gcc python3-dev`"
            ) from error
        return Path(command.get_ext_fullpath(name))


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        for name in SOURCE_DIRECTORIES:
            for source in sorted((ROOT / name).rglob("*_kernels.py")):
                extension = build_kernel(source, ROOT / name)
                build_data["artifacts"].append(f"/{extension.relative_to(ROOT)}")
        build_data["pure_python"] = False
        platform_tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"cp311-abi3-{platform_tag}"
