"""Read cases from a JSON or TOML file, or from an example of the package."""

import json
import os
from pathlib import Path
from typing import Any, Final

import msgspec

from pubsub_udp.cli.topology.case import Case, check_case
from pubsub_udp.errors import ConfigError, InvalidArgument
from pubsub_udp.runtime.text_files import parse_toml, read_text

EXAMPLES: Final = Path(__file__).with_name("examples")


class _Collection(msgspec.Struct, forbid_unknown_fields=True):
    cases: list[Any]
    about: str | list[str] = ""


def example_names() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.toml"))


def read_cases(source: str) -> list[Case]:
    """Read the cases of a file or, if there is none of that name, of an example."""
    path = _find(source)
    document = _parse(read_text(path, "a topology"), path)
    location = source
    try:
        if isinstance(document, dict) and "cases" in document:
            document = msgspec.convert(document, _Collection).cases
        if document == []:
            raise InvalidArgument("it holds no case")
        cases = []
        for number, written in enumerate(document if isinstance(document, list) else [document], 1):
            location = f"{source}: case {number}" if isinstance(document, list) else source
            cases.append(msgspec.convert(written, Case))
            check_case(cases[-1])
    except (InvalidArgument, msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ConfigError(f"{location}: {str(error).replace('`$.', '`')}") from None
    return cases


def _find(source: str) -> str:
    if source in example_names() and not os.path.isfile(source):
        return str(EXAMPLES / f"{source}.toml")
    if not os.path.exists(source):
        raise ConfigError(f"there is no file {source!r}; the examples are {', '.join(example_names())}")
    return source


def _parse(text: str, path: str) -> object:
    suffix = Path(path).suffix.lower()
    # A TOML file may start with a bracket too, but never with a brace after it.
    if suffix != ".json" and (suffix == ".toml" or not text.lstrip("[ \t\n").startswith("{")):
        return parse_toml(text, path)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice")
        members[key] = value
    return members
