"""Compiles the core with mypyc where there is a C compiler. Without one, the package is plain Python.

PUBSUB_UDP_FORM=plain skips the compiling, and PUBSUB_UDP_FORM=compiled makes a failure of it an error.
"""

import os
import runpy
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

compiled = SimpleNamespace(**runpy.run_path("pubsub_udp/compiled.py"))

# Each release of mypyc generates other code, so this names the one that the tests have run on.
MYPYC = "mypy~=2.5.0"
# pip builds without the package's dependencies. Ignoring them everywhere makes all builds the same.
MYPY_OPTIONS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]


def has_compiler() -> bool:
    command = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "").split()
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    is_supported = sys.implementation.name == "cpython" and sys.platform == "linux"
    return is_supported and has_headers and bool(command and shutil.which(command[0]))


class CompileCore(build_ext):
    def run(self) -> None:
        builds = Path(compiled.BUILDS if self.inplace else Path(self.build_lib, "pubsub_udp", "_compiled"))
        staging = Path(self.build_temp, "staging")
        for old in (builds, staging):
            shutil.rmtree(old, ignore_errors=True)
        name = compiled.build_name()
        try:
            self._build(name, staging)
            if compiled.build_name() != name:
                raise RuntimeError("the source has changed during the build")
        except (Exception, SystemExit) as error:  # mypyc exits when it cannot translate something.
            if compiled.wanted_form() == compiled.COMPILED:
                raise
            self.warn(f"the core stays plain Python, because compiling it has failed: {error}")
        else:
            shutil.move(staging / "pubsub_udp" / "_compiled", builds)

    def _build(self, name: str, staging: Path) -> None:
        from mypyc.build import mypycify

        package = f"pubsub_udp._compiled.{name}"
        library, *modules = mypycify(
            [
                *MYPY_OPTIONS,
                f"--cache-dir={os.devnull}",
                *(f"{each.replace('.', '/')}.py" for each in sorted(compiled.MODULES)),
            ],
            opt_level="2",
            debug_level="0",
            multi_file=True,
            group_name=f"{package}.core",
            target_dir=str(Path(self.build_temp, "c")),
        )
        # mypyc writes the headers of a library in a package to where its C files do not look for them.
        library.include_dirs.append(str(Path(self.build_temp, "c", *package.split("."))))
        # A fused multiply-add rounds differently, and a seed must give the same run in both forms.
        library.extra_compile_args = [*library.extra_compile_args, "-ffp-contract=off"]
        for module in modules:
            module.name = package + module.name.removeprefix("pubsub_udp")
        self.distribution.ext_modules = [library, *modules]
        command = ParallelBuild(self.distribution)
        command.build_lib, command.build_temp, command.inplace = str(staging), self.build_temp, False
        command.parallel, command.force = os.cpu_count(), True
        command.ensure_finalized()
        command.run()

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class ParallelBuild(build_ext):
    """Compiles the files of one extension side by side, since setuptools does that only for whole ones."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(self.parallel) as pool:
                return [each for (each,) in pool.map(lambda one: compile_in_turn([one], **options), sources)]

        self.compiler.compile = compile_at_once
        super().build_extensions()


form = compiled.wanted_form()
if form == compiled.COMPILED or (form != compiled.PLAIN and has_compiler()):
    # The real extensions are known only once mypyc has run. This one marks the wheel as platform-specific.
    setup(
        ext_modules=[Extension(compiled.LIBRARY, [])],
        cmdclass={"build_ext": CompileCore},
        setup_requires=[MYPYC],
    )
else:
    setup()
