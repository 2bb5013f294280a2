import contextlib
import fcntl
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from redis_servers import Redis, cluster
from samebits_hicache import StoreError, StoreFullError, open_store
from tier_rig import chain, prefix
from waiting import wait_until

PAGE = 4096
A = chain(0)


def key(number):
    return number.to_bytes(32)


def put(store, *numbers, size=PAGE):
    store.write([key(number) for number in numbers], [memoryview(bytes([number % 256]) * size) for number in numbers])


def present(store, count):
    return [number for number, found in enumerate(store.contains([key(each) for each in range(count)])) if found]


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir() if file.name != "samebits.usage")


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path / "redis", password="hunter2") as server:
        yield server


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture(params=["folder", "redis", "cluster"])
def url(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "store"
    return request.getfixturevalue("redis").url if request.param == "redis" else request.getfixturevalue("nodes")[0].url


def test_every_store_implements_the_interface(url):
    with contextlib.closing(open_store(url)) as store:
        put(store, 1, 2, 3, size=3)
        put(store, 2, size=9)
        store.delete([key(3), key(4)])
        assert store.contains([key(1), key(3)]) == store.touch([key(1), key(3)]) == [True, False]
        assert store.contains([]) == []
        buffers = [memoryview(bytearray(5)) for _ in range(3)]
        assert store.read([key(1), key(2), key(3)], buffers) == [3, 9, None]
        assert [bytes(each) for each in buffers[:2]] == [b"\1\1\1\0\0", b"\2" * 5]


def test_a_prefix_is_restored_from_every_store(url, rig):
    rig(open_store(url)).save(prefix(A, 40))
    assert rig(open_store(url)).restore(A).tiers["storage"] == 40


def test_a_cluster_spreads_the_blocks_and_follows_a_moved_slot(nodes):
    with contextlib.closing(open_store(nodes[1].url.replace("redis", "valkey"))) as store:
        assert present(store, 0) == []
        slot = nodes[0].client.execute_command("CLUSTER", "KEYSLOT", f"samebits:{key(199).hex()}")
        heir = nodes[1 if slot <= 5460 else 0].client
        for node in nodes:
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heir.execute_command("CLUSTER", "MYID"))
        put(store, *range(100, 200), size=1)
        assert present(store, 200)[-100:] == list(range(100, 200))
        assert heir.exists(f"samebits:{key(199).hex()}")
        assert all(node.client.dbsize() > 10 for node in nodes)


def test_redis_may_stop_freeze_and_restart(redis, rig, caplog):
    tiers = rig(open_store(redis.url), prefetch_timeout=0.5)
    tiers.save(prefix(A, 40))
    redis.stop()
    assert tiers.restore(A).outcome == "store_down"
    redis.start()
    assert tiers.restore(A).outcome == "hit"
    with redis.frozen():
        assert tiers.restore(A).outcome == "timeout"
    tiers.settle()
    assert tiers.restore(A).outcome == "hit"
    assert f"redis://127.0.0.1:{redis.port}" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_restart_between_two_calls_goes_unnoticed(redis):
    with contextlib.closing(open_store(redis.url)) as store:
        put(store, 1)
        redis.stop()
        redis.start()
        assert present(store, 2) == [1]


def test_a_full_redis_says_so_without_quoting_the_value(redis):
    redis.client.config_set("maxmemory", 1)
    with contextlib.closing(open_store(redis.url)) as store, pytest.raises(StoreFullError, match=r"^[^\\]*maxmemory"):
        put(store, 1)


def test_a_wrong_password_is_logged_at_the_start_and_not_shown(redis, rig, caplog):
    rig(open_store(redis.url.replace("hunter2", "letmein"))).settle()
    assert "is down: invalid username-password pair" in caplog.text
    assert "letmein" not in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "redis://:se/cret@127.0.0.1",
        "redis://user:12/cret@127.0.0.1",
        "redis://user:cret",
        "redis://:[cret@127.0.0.1",
        "redis://:cret@",
        "redis:/:cret@127.0.0.1",
        "redis//:cret@127.0.0.1",
        "user:cret@127.0.0.1:6379",
        "s3://key:cret@bucket",
        "file://cret/folder",
        "",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(ValueError, match=r"URL|empty") as refusal:
        open_store(url)
    assert "cret" not in str(refusal.value)
    assert refusal.value.__context__ is None


def test_a_password_in_the_query_is_not_in_the_name():
    assert open_store("valkey://127.0.0.1:1/2?password=secret").name == "valkey://127.0.0.1:1/2"


def test_a_file_url_names_a_private_folder(tmp_path):
    folder = tmp_path / "my störe"
    put(open_store(folder.as_uri()), 1)
    assert present(open_store(folder), 2) == [1]
    assert folder.stat().st_mode & 0o077 == 0


def test_a_file_cannot_be_a_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be a store"):
        open_store(tmp_path / "file")


@pytest.mark.parametrize("name", ["~no-such-user/store", "x" * 300], ids=["unknown user", "too long"])
def test_an_impossible_path_cannot_be_a_store(name):
    with pytest.raises(ValueError, match="cannot be a store"):
        open_store(name)


def test_a_folder_evicts_what_was_used_least_recently(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    store = open_store(tmp_path, 8 * PAGE)
    put(store, *range(8))
    store.touch([key(0)])
    put(store, 8)
    store.touch([key(2)])
    put(store, 9, 10)
    assert present(store, 11) == [0, 2, 5, 6, 7, 8, 9, 10]
    assert store.usage == (8 * PAGE, 8 * PAGE)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_smaller_size_applies_from_the_first_write(tmp_path):
    put(open_store(tmp_path), *range(8))
    put(smaller := open_store(tmp_path, 2 * PAGE), 8)
    assert present(smaller, 9) == [7, 8]
    with pytest.raises(StoreFullError, match="larger than the store's size"):
        put(smaller, 9, size=3 * PAGE)
    assert present(smaller, 9) == [7, 8]


def test_a_folder_that_is_removed_is_created_again(tmp_path):
    store = open_store(tmp_path / "store")
    put(store, 1)
    (tmp_path / "store").rename(tmp_path / "old")
    assert present(store, 2) == []
    put(store, 0)
    assert (present(store, 2), store.usage[0]) == ([0], PAGE)


def test_a_folder_that_turns_into_a_file_is_down(tmp_path):
    store = open_store(tmp_path / "store")
    (tmp_path / "store").rename(tmp_path / "old")
    (tmp_path / "store").touch()
    with pytest.raises(StoreError):
        put(store, 0)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("size", [2 * PAGE, 2**21])
def test_a_full_disk_leaves_the_old_value_and_the_count(tmp_path, monkeypatch, size):
    store = open_store(tmp_path)
    put(store, 1)
    open_file = Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: path.symlink_to("/dev/full") or open_file(path, mode))
    with pytest.raises(StoreFullError, match="No space left"):
        put(store, 1, size=size)
    assert not (tmp_path / "samebits.incoming").is_symlink()
    assert (size_of(tmp_path), store.usage[0]) == (PAGE, PAGE)


@pytest.mark.parametrize("size", [2**20, 3 * 2**20 + 65])
def test_a_large_value_is_kept_exactly(url, size):
    value, buffer = random.Random(0).randbytes(size), bytearray(size)
    with contextlib.closing(open_store(url)) as store:
        store.write([key(77)], [memoryview(value)])
        assert store.read([key(77)], [memoryview(buffer)]) == [size]
    assert buffer == value


WRITER = """
import sys
from samebits_hicache import open_store
folder, size, capacity, first, count = sys.argv[1], *map(int, sys.argv[2:])
store = open_store(folder, capacity)
for number in range(first, first + count):
    store.write([number.to_bytes(32)], [memoryview(bytes([number % 256]) * size)])
"""


def writer(*arguments):
    return subprocess.Popen([sys.executable, "-c", WRITER, *map(str, arguments)])


def test_processes_that_share_a_folder_never_exceed_its_size(tmp_path):
    capacity = 20 * PAGE
    open_store(tmp_path)
    writers = [writer(tmp_path, PAGE, capacity, 1000 * index, 300) for index in range(3)]
    sizes = []
    while any(each.poll() is None for each in writers):
        with (tmp_path / "samebits.usage").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            sizes.append(size_of(tmp_path))
        time.sleep(0.001)
    assert [each.returncode for each in writers] == [0, 0, 0]
    assert max(sizes) == size_of(tmp_path) == int((tmp_path / "samebits.usage").read_text()) == capacity


def test_a_writer_killed_in_mid_write_leaves_only_whole_values(tmp_path):
    size = 2**23
    incoming = tmp_path / "samebits.incoming"

    def killed_in_mid_write():
        with writer(tmp_path, size, 3 * size, 0, 10**6) as process:
            wait_until(lambda: any(tmp_path.glob("*.block")) and incoming.exists())
            process.kill()
        return incoming.exists()

    wait_until(killed_in_mid_write)
    assert {file.stat().st_size for file in tmp_path.glob("*.block")} == {size}
    put(store := open_store(tmp_path, 3 * size), 10**7)
    assert not incoming.exists()
    assert store.usage[0] == size_of(tmp_path) <= 3 * size
