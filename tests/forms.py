"""The core has two forms, compiled and plain, and a run of the tests uses one of them.

Compiled code calls its own functions directly and has its constants built in, so a patch would pass it by. A
test that patches it is marked `plain_only`, and any other test that tries to fails.
"""

import inspect
import os
import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import pytest

from pubsub_udp import compiled

IS_COMPILED = compiled.is_in_use()


def environment_for(form):
    return os.environ | {compiled.FORM_VARIABLE: form}


@cache
def constants():
    sources = [Path(compiled.PACKAGE).parent / f"{name.replace('.', '/')}.py" for name in compiled.MODULES]
    return {name for each in sources for name in re.findall(r"^(\w+): Final", each.read_text(), re.MULTILINE)}


def is_built_in(target, name):
    if inspect.isclass(target):
        return target.__module__ in compiled.MODULES
    if inspect.ismodule(target) and target.__name__ in compiled.MODULES:
        return name in constants() or getattr(getattr(target, name), "__module__", None) in compiled.MODULES
    return False


def refuse_patches_of_compiled_code():
    def guarded(self, target, name, *value, **options):
        owner, attribute = target, name
        if isinstance(target, str):
            path, _, attribute = target.rpartition(".")
            owner = resolve_name(path)
        if is_built_in(owner, attribute):
            pytest.fail(f"{attribute} is compiled, so a test that patches it needs the mark `plain_only`")
        patch(self, target, name, *value, **options)

    patch, pytest.MonkeyPatch.setattr = pytest.MonkeyPatch.setattr, guarded
