"""The fixture `rdma_cluster`. pytest loads this by itself, and only a test that uses the fixture needs `cepctl`."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from .cluster import Cluster


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "rdma_cluster(hosts=2, devices=1, options=()): the cluster that the fixture rdma_cluster starts",
    )


@pytest.fixture
def rdma_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """A cluster of software RDMA devices for this test alone. The mark of the same name has its arguments."""
    mark = request.node.get_closest_marker("rdma_cluster")
    with Cluster(*mark.args, **mark.kwargs) if mark else Cluster() as cluster:
        yield cluster
