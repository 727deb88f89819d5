"""A listing has one released fact on each line. Lines are added, and never changed or removed."""

from pathlib import Path


def differences(name, facts):
    """The listed lines that no longer hold, and the facts that are not listed."""
    lines = Path(__file__).with_name(name).read_text().splitlines()
    listed, facts = {line for line in lines if line and not line.startswith("#")}, set(facts)
    return sorted(listed - facts), sorted(facts - listed)


def check(name, facts):
    broken, new = differences(name, facts)
    assert not broken, "\n".join([f"users rely on these lines of {name}, which no longer hold:", *broken])
    assert not new, "\n".join([f"to release these, add them to {name}:", *new])
