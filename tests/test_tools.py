import importlib
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

TOOLS = Path(__file__).parents[1] / "tools"
COMMANDS = [path.stem for path in sorted(TOOLS.glob("*.py")) if re.search("^@click", path.read_text(), re.M)]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_tool_starts_as_a_module_and_says_what_it_does(name):
    tool = importlib.import_module(f"tools.{name}")
    result = CliRunner().invoke(tool.main, ["--help"])
    assert result.exit_code == 0
    assert " ".join(tool.__doc__.split()[:5]) in result.stdout
