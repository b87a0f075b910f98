"""Certificates, and a locked server, for all the tests here."""

import pytest

from replay_server import Server, Table
from tests.support.keys import ADMIN_TOKEN, TOKEN, Authority


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="package")
def stranger(tmp_path_factory):
    """An authority that no server trusts."""
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="package")
def locked():
    with Server(
        [Table("replay"), Table("untouched")], shards=2, token=TOKEN, admin_token=ADMIN_TOKEN
    ) as server:
        yield server
