"""The `isolated_limiter` fixture. pytest loads this module through an entry point."""

from collections.abc import Iterator

import pytest

from django_ratelimiter import testing


@pytest.fixture
def isolated_limiter() -> Iterator[testing.FrozenClock]:
    """Run the test with an empty in-memory store and a frozen clock.

    Yields:
        The clock, which `advance(seconds)` moves forward.
    """
    with testing.isolated_limiter() as clock:
        yield clock
