import contextlib
import errno
import fcntl
import os
import random
import resource
import shutil
import subprocess
import sys
import time
import tracemalloc
import types
from pathlib import Path

import pytest
import valkey.utils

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


@pytest.fixture(params=[errno.ENOSPC, errno.EDQUOT], ids=["disk", "quota"])
def disk(request, tmp_path, monkeypatch):
    """Files in `tmp_path` cannot be opened for writing once they hold `disk.pages` pages."""
    disk, open_file = types.SimpleNamespace(pages=4), Path.open

    def open_if_room(path, mode):
        if size_of(tmp_path) >= disk.pages * PAGE:
            raise OSError(request.param, os.strerror(request.param))
        return open_file(path, mode)

    monkeypatch.setattr(Path, "open", open_if_room)
    return disk


def test_a_full_disk_evicts_the_oldest_blocks_and_space_that_returns_is_used(tmp_path, disk):
    store = open_store(tmp_path, 100 * PAGE)
    put(store, *range(6))
    assert (present(store, 6), store.usage) == ([2, 3, 4, 5], (4 * PAGE, 5 * PAGE))
    disk.pages = 50
    put(store, *range(6, 46))
    assert (len(present(store, 46)), store.usage) == (44, (44 * PAGE, 100 * PAGE))
    disk.pages = 20
    put(store, 46)
    assert present(store, 47) == list(range(33, 47))


def test_two_servers_make_room_with_each_others_blocks(tmp_path, disk):
    stores = open_store(tmp_path), open_store(tmp_path)
    for number in range(9):
        put(stores[number % 2], number)
    assert present(stores[0], 9) == [5, 6, 7, 8]
    assert stores[0].usage[0] == size_of(tmp_path)


def test_a_disk_that_others_have_filled_is_reported_as_full(tmp_path, disk):
    store, disk.pages = open_store(tmp_path), 1
    put(store, 0)
    disk.pages = 0
    with pytest.raises(StoreFullError, match=r"No space|quota"):
        put(store, 1)
    assert store.usage[0] == size_of(tmp_path) == 0


SMALL_DISK = """
import pathlib, sys
from samebits_hicache import StoreFullError, open_store
folder = pathlib.Path(sys.argv[1])
store, other = open_store(folder), folder / "other"
other.write_bytes(bytes(2**22))

def put(number, size=2**20 + 64):
    store.write([number.to_bytes(32)], [memoryview(bytes(size))])
    return [each for each in range(20) if store.contains([each.to_bytes(32)])[0]]

print([put(number) for number in range(8)][-1])
try:
    put(8, 2**23)
except StoreFullError:
    other.unlink()
    print([put(number) for number in range(9, 13)][-1])
"""


def test_a_real_disk_that_fills_and_is_not_emptied_for_a_block_that_can_never_fit(tmp_path):
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m tmpfs "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    output = subprocess.check_output([*mount, sys.executable, "-c", SMALL_DISK, tmp_path], text=True)
    assert output.splitlines() == ["[5, 6, 7]", "[5, 6, 7, 9, 10, 11, 12]"]


def test_a_limit_on_the_size_of_files_evicts_nothing(tmp_path):
    put(store := open_store(tmp_path), 0, 1, 2, size=2**19)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(StoreFullError, match="File too large"):
            put(store, 3, size=2**20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert present(store, 4) == [0, 1, 2]


def test_a_folders_usage_is_known_at_once_and_follows_deletions(tmp_path):
    put(open_store(tmp_path / "store"), 0, 1, 2)
    store = open_store(tmp_path / "store", 8 * PAGE)
    assert store.usage == (3 * PAGE, 8 * PAGE)
    store.measure()
    next((tmp_path / "store").glob("*.block")).unlink()
    wait_until(lambda: store.measure() or store.usage[0] == 2 * PAGE)
    shutil.rmtree(tmp_path / "store")
    store.measure()
    assert (store.usage[0], (tmp_path / "store").exists()) == (0, False)


def test_a_size_holds_for_every_store_and_for_all_who_share_it(url):
    with contextlib.closing(open_store(url, 4 * PAGE)) as one, contextlib.closing(open_store(url, 4 * PAGE)) as other:
        put(one, 10, 11)
        put(other, 12, size=2 * PAGE)
        other.touch([key(10)])
        put(one, 13)
        assert present(one, 20)[-3:] == [10, 12, 13]
        put(other, 14)
        assert present(one, 20)[-3:] == [10, 13, 14]
        with pytest.raises(StoreFullError, match="larger than the store's size"):
            one.write([key(15), key(16)], [memoryview(bytes(5 * PAGE)), memoryview(bytes(PAGE))])
        assert present(one, 20)[-4:] == [10, 13, 14, 16]


def test_a_size_counts_the_blocks_that_redis_has_and_leaves_other_keys_alone(redis):
    redis.client.config_set("proto-max-bulk-len", "1mb")
    redis.client.set("samebits:mine", "x")
    size = 2**21
    with contextlib.closing(open_store(redis.url)) as plain, contextlib.closing(open_store(redis.url, size)) as store:
        put(plain, 0, size=size - PAGE)
        put(store, 1)
        wait_until(lambda: store.measure() or store.usage == (size, size))
        put(store, 2)
        assert present(store, 3) == [1, 2]
        plain.delete([key(1)])
        wait_until(lambda: store.measure() or store.usage == (PAGE, size))
    assert redis.client.get("samebits:mine") == b"x"


def test_without_a_size_redis_reports_its_own_memory(redis):
    redis.client.config_set("maxmemory", 2**26)
    with contextlib.closing(open_store(redis.url)) as store:
        put(store, 0, size=2**23)
        store.measure()
    assert 2**23 < store.usage[0] < store.usage[1] == 2**26


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_value_above_the_limit_of_redis_is_kept_in_parts_under_one_key(redis, limit):
    value, buffers = random.Random(0).randbytes(3 * 2**21 + 65), [bytearray(3 * 2**21 + 65), bytearray(9)]
    with contextlib.closing(open_store(redis.url)) as store:
        store.write([key(0)], [memoryview(value)])
        assert redis.client.get(f"samebits:{key(0).hex()}") == value
    redis.client.config_set(limit, "1mb")
    with contextlib.closing(open_store(redis.url)) as store:  # The old connection's buffer is larger than that.
        put(store, 1, size=2 * len(value))
        store.write([key(1)], [memoryview(value)])
        assert store.read([key(1), key(1)], list(map(memoryview, buffers))) == [len(value)] * 2
    assert (buffers, redis.client.dbsize()) == ([value, value[:9]], 2)


def test_a_redis_that_refuses_commands_gets_large_values_and_no_error_quotes_one(tmp_path):
    with (
        Redis(tmp_path, "--rename-command", "CONFIG", "", "--rename-command", "DEL", "") as redis,
        contextlib.closing(open_store(redis.url)) as store,
    ):
        put(store, 0, size=2**21)
        assert present(store, 1) == [0]
        with pytest.raises(StoreError, match=r"^unknown command .DEL.$"):
            store.delete([key(0)])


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


def test_replies_are_read_by_the_compiled_parser():
    """The client's own copies a snapshot several times, holding the GIL. It is used if libvalkey is not installed."""
    assert valkey.utils.LIBVALKEY_AVAILABLE


def test_a_write_does_not_copy_its_value(url):
    value = memoryview(bytes(2**23))
    with contextlib.closing(open_store(url)) as store:
        put(store, 1)
        tracemalloc.start()
        try:
            store.write([key(2)], [value])
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        store.delete([key(1), key(2)])
    assert peak < len(value) / 4


def test_a_clusters_connections_keep_no_buffer_of_a_large_reply(nodes):
    """Each node has its own connections, and a reader never shrinks its buffer."""
    value = memoryview(bytearray(2**20))
    with contextlib.closing(open_store(nodes[0].url)) as store:
        store.write([key(1)], [value])
        assert [store.read([key(1)], [value]) for _ in range(2)] == [[len(value)]] * 2
        pools = [node.valkey_connection.connection_pool for node in store._client._client.get_primaries()]
        kept = [each._parser._reader.len() for pool in pools for each in pool._available_connections]
        store.delete([key(1)])
    assert set(kept) == {0}
