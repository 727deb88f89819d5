"""Chooses between the two forms of the core: the Python source, and what mypyc has compiled from it.

The build puts the compiled modules into a folder that is named after a checksum of their source. Python does
not look there by itself. So they run only if `install` finds the folder for the source as it is now, and a
module that was compiled before an edit can never shadow it. `setup.py` runs this file too.
"""

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from typing import Final

FORM_VARIABLE: Final = "PUBSUB_UDP_FORM"
PLAIN: Final = "plain"
COMPILED: Final = "compiled"

PACKAGE: Final = os.path.dirname(os.path.abspath(__file__))
BUILDS: Final = os.path.join(PACKAGE, "_compiled")
LIBRARY: Final = "core__mypyc"  # It has all the code. Each module's own file only calls into it.
# Compiled code has the constants and the field positions of what it imports built in, so the checksum covers
# all folders but these, which nothing compiled imports.
_NOT_BUILT_IN: Final = {"_compiled", "__pycache__", "analysis", "cli", "scapy_layer", "sim", "wireshark"}

# These modules run for every message or datagram. Compiling others would only lengthen the build.
_MODULES_BY_PACKAGE: Final = {
    "wire": "abridged ack batch compact datagram header packet repair runs sealing varint",
    "transport": """
        coalescing compact_packer confirmations congestion connection credit cursors delayed_acks
        delivery_rate dialer endpoint heartbeats inbound listener liveness loss loss_history loss_rate node
        outbound packer path_size queue_delay ranges received records recovery rtt scheduler send_channel
        sent_packets
    """,
    "matching": "filters index patterns values",
    "broker": """
        advertisements batch context core delivery_queue publishing receipt subscription subscriptions topics
    """,
    "broker.frontends.native": "connection delivery_channel publish_channel",
    "broker.log": "message_log replay",
    "node": "broker_node",
    "client": "base_publisher connection_pool inbox outgoing_topic publisher stream subscriber windowed",
    "runtime": "driver in_process linux message_iterator mmsg publish_queue udp",
}
MODULES: Final = frozenset(
    f"pubsub_udp.{package}.{name}" for package, names in _MODULES_BY_PACKAGE.items() for name in names.split()
)


def build_name() -> str:
    """Return the name of the folder for a build of the source as it is now."""
    checksum = 0
    for folder, subfolders, files in os.walk(PACKAGE):
        subfolders[:] = sorted(set(subfolders) - _NOT_BUILT_IN)
        for name in sorted(each for each in files if each.endswith(".py") and each[0] != "."):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                checksum = zlib.crc32(name.encode() + file.read(), checksum)
    return f"source_{checksum:08x}"


class _Finder:
    """Gives Python the compiled file of each module in `MODULES`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        file = os.path.join(self._folder, *name.split(".")[1:]) + EXTENSION_SUFFIXES[0]
        return ModuleSpec(name, ExtensionFileLoader(name, file), origin=file)


def wanted_form() -> str:
    """Return the form that the environment asks for, or "" if either will do.

    Only a build insists on the compiled form. Spark's executors inherit the variable, and run from a zip
    file.
    """
    form = os.environ.get(FORM_VARIABLE, "")
    if form not in ("", PLAIN, COMPILED):
        raise ImportError(f"{FORM_VARIABLE} must be {PLAIN!r} or {COMPILED!r}, not {form!r}")
    return form


def install() -> None:
    """Make imports use the compiled form, if it is wanted and up to date."""
    if wanted_form() != PLAIN and os.path.isdir(BUILDS):
        folder = os.path.join(BUILDS, build_name())
        if os.path.exists(os.path.join(folder, LIBRARY + EXTENSION_SUFFIXES[0])):
            sys.meta_path.insert(0, _Finder(folder))


def is_in_use() -> bool:
    return any(isinstance(each, _Finder) for each in sys.meta_path)


def describe() -> str:
    return COMPILED if is_in_use() else f"plain Python, because {_why_plain()}"


def _why_plain() -> str:
    if wanted_form() == PLAIN:
        return f"{FORM_VARIABLE} asks for that"
    if os.path.isdir(BUILDS):
        return "its source or Python has changed since the build; install it again"
    return "it was installed without a build; install it again with a C compiler and Python's headers"
