"""The compiled core and plain Python: which one runs, and that both do the same."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest

from pubsub_udp import compiled
from tests.forms import IS_COMPILED, environment_for

ROOT = Path(__file__).parents[1]
SEEDS = "3", "9", "22"
SHOW_FORM = """
import pubsub_udp.wire.varint as varint
from pubsub_udp import compiled
print(compiled.describe(), type(varint.encode_varint).__name__, varint.encode_varint(1), sep="\\n")
"""

needs_a_build = pytest.mark.skipif(
    not IS_COMPILED, reason="it needs the compiled core; `make compile` builds it"
)


def python(*arguments, form="", folder=ROOT, **variables):
    environment = environment_for(form) | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def in_both_forms(*arguments):
    def probe(form):
        result = python("-m", "tests.form_probes", *arguments, form=form)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(probe, [compiled.PLAIN, compiled.COMPILED]))


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(
        ROOT / "pubsub_udp", tmp_path / "pubsub_udp", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.py", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def append_to(file, text):
    file.write_text(file.read_text() + text)


@needs_a_build
def test_a_seed_sends_the_same_datagrams_at_the_same_times_in_both_forms():
    plain, native = in_both_forms("runs", *SEEDS)
    assert plain == native
    shapes, sealed, features, digests = zip(*plain.values(), strict=True)
    assert {"alone", "ring"} < set(shapes) and set(sealed) == {True, False}
    assert {each for some in features for each in some} == {"groups", "spool", "mqtt"}
    assert len(set(digests)) == len(SEEDS)


@needs_a_build
def test_an_argument_of_any_type_has_the_same_outcome_in_both_forms():
    plain, native = in_both_forms("errors")
    assert plain == native
    assert native["publish(topic=2)"] == "InvalidArgument: a topic must be a str, not int"
    assert native["publish(x=np.float64(2.5))"] == "accepted"
    assert native["Broker(queue_bytes=inf)"] == "accepted"
    assert not [title for title, outcome in native.items() if outcome.startswith("TypeError")]


@needs_a_build
def test_every_listed_module_runs_compiled():
    assert not [name for name in compiled.MODULES if import_module(name).__file__.endswith(".py")]


@needs_a_build
def test_a_build_never_shadows_edited_source(checkout):
    def shown():
        return python("-c", SHOW_FORM, folder=checkout)

    append_to(checkout / "pubsub_udp/cli/pub.py", "# Nothing compiled imports the command line.\n")
    assert shown().stdout.splitlines() == ["compiled", "builtin_function_or_method", r"b'\x01'"]
    append_to(checkout / "pubsub_udp/wire/varint.py", "encode_varint = lambda value: 'edited'\n")
    why, *rest = shown().stdout.splitlines()
    assert why.startswith("plain Python, because its source") and rest == ["function", "edited"]


@needs_a_build
def test_an_edited_constant_of_a_plain_module_ends_the_use_of_the_build_too(checkout):
    append_to(checkout / "pubsub_udp/wire/control.py", "MAX_WILL = 1\n")
    assert python("-c", SHOW_FORM, folder=checkout).stdout.startswith("plain Python")


def test_the_checksum_leaves_out_only_what_nothing_compiled_imports():
    left_out = runpy.run_path(compiled.__file__)["_NOT_BUILT_IN"]
    package = Path(compiled.PACKAGE)
    covered = [each for each in package.rglob("*.py") if left_out.isdisjoint(each.relative_to(package).parts)]
    imports_one = re.compile(
        rf"^\s*(from|import) pubsub_udp(\.| import .*\b)({'|'.join(left_out)})\b", re.MULTILINE
    )
    importers = {each.name for each in covered if imports_one.search(each.read_text())}
    assert importers == {"__main__.py", "relay.py"}  # Nothing compiled imports these two.


@pytest.mark.parametrize("form", ["", "plain"])
def test_version_and_status_say_which_form_runs(cli, form):
    cli.environment[compiled.FORM_VARIABLE] = form
    first, second = cli.run("--version").stdout.decode().splitlines()
    is_compiled = second == "core: compiled"
    assert first == f"pubsub-udp, version {version('pubsub-udp')}"
    assert (
        second == "core: plain Python, because PUBSUB_UDP_FORM asks for that"
        if form
        else is_compiled >= IS_COMPILED
    )
    cli.broker()
    assert json.loads(cli.run("status", "--json").stdout)["compiled"] is is_compiled
    assert ("core: compiled" if is_compiled else "core: plain Python") in cli.run("status").stdout.decode()


def test_an_unknown_form_is_named():
    assert (
        "must be 'plain' or 'compiled', not 'fast'" in python("-c", "import pubsub_udp", form="fast").stderr
    )


def build(checkout, form="", **variables):
    shutil.rmtree(checkout / "pubsub_udp/_compiled", ignore_errors=True)
    return python("setup.py", "--quiet", "build", "--build-lib=lib", form=form, folder=checkout, **variables)


def test_without_a_compiler_the_build_is_plain_python(checkout):
    assert build(checkout, CC="no-such-compiler").returncode == 0
    why, kind, _ = python("-c", SHOW_FORM, folder=checkout / "lib").stdout.splitlines()
    assert "installed without a build" in why and kind == "function"


@needs_a_build
def test_a_build_that_fails_leaves_plain_python_unless_the_compiled_form_was_asked_for(checkout):
    append_to(checkout / "pubsub_udp/broker/batch.py", "this is not Python\n!")
    result = build(checkout)
    assert result.returncode == 0 and "the core stays plain Python" in result.stderr
    assert "installed without a build" in python("-c", SHOW_FORM, folder=checkout / "lib").stdout
    assert build(checkout, "compiled").returncode != 0
