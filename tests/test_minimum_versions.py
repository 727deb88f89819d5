import pytest

from tools.minimum_versions import minimum_versions

SETUP = """
[options]
install_requires =
    click>=8.2
    # a comment
    {}
[options.extras_require]
analysis =
    pyspark>=4,<5
dev =
    pytest
"""


def test_each_runtime_dependency_is_pinned_to_its_minimum():
    pins = minimum_versions(SETUP.format('trio[extra] <2, >= 0.30; python_version >= "3.12"'))
    assert pins == ["click==8.2", 'trio==0.30; python_version >= "3.12"', "pyspark==4"]


def test_a_dependency_without_a_minimum_is_refused():
    with pytest.raises(SystemExit, match="no minimum for 'trio'"):
        minimum_versions(SETUP.format("trio"))
