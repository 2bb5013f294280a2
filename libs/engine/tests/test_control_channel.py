"""The link between two ranks, with each on a machine of its own, and a network that is slow, distant or cut."""

import contextlib
import json
import pickle
import queue
import socket
import time

import attrs
import pytest

import machines
from samebits_engine import RankError
from samebits_engine._distributed import handshake
from samebits_engine._distributed.control_channel import ControlChannel
from samebits_engine._distributed.messages import Failure, Shutdown
from samebits_engine._distributed.rendezvous import Rendezvous
from waiting import wait_until

TIMEOUT = 2.0


@pytest.fixture
def network(tmp_path):
    if reason := machines.why_not():
        pytest.skip(reason)
    with machines.Network(2, tmp_path) as network:
        yield network


@pytest.fixture
def places(network, tmp_path):
    return [
        attrs.evolve(Rendezvous.at_file(str(tmp_path / "store"), rank, 2), addresses=[machine.address])
        for rank, machine in enumerate(network.machines)
    ]


def admit(network, places, timeout=TIMEOUT, patience=60):
    links = []
    arguments = places[0], [1], timeout, links.append, lambda: None, patience
    return network.machines[0].call(lambda: handshake.admit(*arguments) or links[0])


def call(network, places):
    def work():
        with places[1].posting_failure():
            return handshake.call(places[1], 0, lambda: None)[0]

    return network.machines[1].call(work)


@contextlib.contextmanager
def connected(links, timeout=TIMEOUT):
    """Each end's channel, and what reaches it."""
    inboxes = [queue.Queue(), queue.Queue()]
    links = [link.result() for link in links]
    channels = [ControlChannel(link, timeout, inbox.put) for link, inbox in zip(links, inboxes, strict=True)]
    try:
        yield channels, inboxes
    finally:
        for channel in channels:
            channel.shut_down()
        for channel in channels:
            channel.join()


@pytest.fixture
def pair(network, places):
    with connected([admit(network, places), call(network, places)]) as both:
        yield both


def test_a_cut_shorter_than_the_timeout_is_survived_though_tcp_stays_silent_for_longer(network, pair):
    channels, inboxes = pair
    mended = time.monotonic() + 0.6 * TIMEOUT
    network.loses = lambda packet: packet[9] == socket.IPPROTO_TCP or time.monotonic() < mended
    for number, channel in enumerate(channels):
        channel.send(pickle.dumps(number))
    with pytest.raises(queue.Empty):
        inboxes[0].get(timeout=1.4 * TIMEOUT)
    network.mend()
    assert [inbox.get(timeout=30) for inbox in inboxes] == [1, 0]


def test_a_long_cut_is_reported_at_both_ends_and_frees_a_sender_that_waits(network, pair):
    channels, inboxes = pair
    network.cut()
    channels[0].send(pickle.dumps(bytes(30_000_000)))
    assert [inbox.get(timeout=30) for inbox in inboxes] == [
        Failure(RankError, f"rank {peer} has died or does not answer: nothing has come from it for 2 s")
        for peer in (1, 0)
    ]


def test_heartbeats_over_udp_do_not_hide_a_connection_that_is_lost(network, places):
    with connected([admit(network, places), call(network, places)], timeout=1) as (_, inboxes):
        network.loses = lambda packet: packet[9] == socket.IPPROTO_TCP
        assert "nothing has come from it over TCP" in inboxes[0].get(timeout=30).message


def test_a_message_may_take_longer_than_the_timeout_even_where_udp_is_blocked(network, pair):
    (channels, inboxes), message, began = pair, bytes(range(256)) * 3000, time.monotonic()
    network.loses = lambda packet: packet[9] == socket.IPPROTO_UDP
    network.machines[0].limit_rate(2_000_000)
    channels[0].send(pickle.dumps(message))
    assert inboxes[1].get(timeout=60) == message
    assert time.monotonic() - began > 1.4 * TIMEOUT
    assert inboxes[0].empty()


def test_small_messages_leave_at_once_and_wait_for_no_answer(network, places):
    with connected([admit(network, places), call(network, places)], timeout=60) as (channels, inboxes):
        network.loses = lambda packet: packet[12:16] == socket.inet_aton(network.machines[1].address)
        for number in range(4):
            channels[0].send(pickle.dumps(number))
            assert inboxes[1].get(timeout=10) == number
        network.mend()


def test_a_failure_is_not_kept_waiting_behind_other_messages(network, pair):
    channels, inboxes = pair
    network.machines[0].limit_rate(8_000_000)
    for _ in range(1000):
        channels[0].send(pickle.dumps(bytes(100_000)))
    channels[0].shut_down("the cause")
    arrived = list(iter(lambda: inboxes[1].get(timeout=30), Shutdown("the cause")))
    assert len(arrived) < 100


def test_other_callers_are_turned_away_and_the_port_is_closed_afterwards(network, places):
    admitted = admit(network, places)
    address, port = json.loads(wait_until(lambda: places[1].posted("notice/0")))["place"]
    assert network.machines[0].listening() == {("10.0.0.1", str(port))}
    for hello in (b"GET / HTTP/1.1\r\n\r\n\r\n\r\n", handshake._HELLO.pack(bytes(16), 1, 9)):
        with network.machines[1].call(socket.create_connection, (address, port), 30).result() as stranger:
            stranger.sendall(hello)
            assert stranger.recv(1) == b""
    with connected([admitted, call(network, places)]):
        assert network.machines[0].listening() == set()


def test_the_notice_of_a_leader_that_was_killed_is_outwaited(network, places):
    notice = {"code": handshake._code(), "place": ["10.0.0.1", 9], "secret": "00", "timeout": TIMEOUT}
    places[0].post("notice/0", json.dumps(notice))
    calling = call(network, places)
    wait_until(lambda: network.packets >= 2)
    with connected([admit(network, places), calling]) as (channels, inboxes):
        channels[1].send(pickle.dumps("here"))
        assert inboxes[0].get(timeout=30) == "here"


def test_both_ends_say_that_their_code_differs(network, places, monkeypatch):
    admitted = admit(network, places)
    wait_until(lambda: places[1].posted("notice/0"))
    monkeypatch.setattr(handshake, "_code", lambda: "a later one")
    with pytest.raises(ValueError, match="different code"):
        call(network, places).result()
    with pytest.raises(RankError, match=r"^rank 1: .* rank 0 has the engine \w+ on torch .*, and this a later one"):
        admitted.result()


def test_both_ends_say_that_the_leader_s_address_is_out_of_reach(network, places, monkeypatch):
    monkeypatch.setattr(handshake, "_SECONDS_TO_CONNECT", 0.2)
    places[0] = attrs.evolve(places[0], addresses=["127.0.0.1"])
    for end in [admit(network, places, timeout=0.2), call(network, places)]:
        with pytest.raises((RankError, ValueError), match=r"from 10.0.0.2 to rank 0 at 127.0.0.1: .* GLOO_SOCKET_IFN"):
            end.result()


def test_a_rank_that_never_calls_is_named(network, places):
    with pytest.raises(RankError, match=r"rank 1 has not joined in 0\.1 s"):
        admit(network, places, patience=0.1).result()
    assert places[1].posted("notice/0") == ""
