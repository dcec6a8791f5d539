import pytest
from frontends.layers import single_node


@pytest.fixture(autouse=True)
def repeatable_numbers():
    """A test draws the same numbers whichever tests ran before it."""
    single_node.restart_draws()
