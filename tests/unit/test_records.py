"""The small records that releases have stored. The samples are never written again."""

import json
import shutil
from pathlib import Path

import pytest

from raytide.local.home import ClusterDir
from raytide.local.remote.head_files import Head
from raytide.monitor.records import MonitorDir
from raytide.providers.hosts import CODEC


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "data/records-format-1", tmp_path / "demo")


def test_a_clusters_record_opens_and_stays_readable_to_the_release_that_wrote_it(stored):
    before, directory = json.loads((stored / "cluster.json").read_text()), ClusterDir(stored)
    record = directory.read()
    assert record.ray_address == "127.0.0.1:20001"
    directory.write(record)
    assert json.loads(directory.record_file.read_text()) == before


def test_the_records_of_a_monitor_of_hosts_and_of_a_head_open(stored):
    assert MonitorDir(stored).recall().ray_address == "10.0.0.1:6379"
    book = CODEC.validate_json((stored / "hosts.json").read_bytes())
    assert (book.in_use["a"].id, book.ended, list(book.unreached)) == ("a-1", ["b-1"], ["b"])
    head = Head.parse((stored / "head.json").read_text())
    assert (head.machine.address, head.port, head.has_token) == ("10.0.0.2", 6379, True)
