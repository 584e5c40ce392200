"""The agent on a host where others use the GPUs and the ports."""

import itertools
import socket

from tests.support import eventually
from tidemill.protocol.messages import CheckGpus, Stop

QUICK = (
    "from tidemill.agent.sharing import shared_host as s; s.SETTLE_S = s.FRESH_S = 0; s.LONGEST_POLL_S = 0.1"
)
_NUMBERS = itertools.count(1)


def busy(host):
    host.send(CheckGpus(number := next(_NUMBERS)))
    report = host.hear("gpus_reported", lambda report: report.number == number)
    return {each.index: each.detail for each in report.busy}


def test_a_gpu_is_busy_for_as_long_as_a_stranger_is_on_it(new_host, gpus):
    host = new_host(devices="1 0", alteration=QUICK)
    stranger = gpus.start_stranger(1, name="/opt/a,b/bin/python3")
    assert list(busy(host)) == [0] and f"python3, pid {stranger.pid}, of " in busy(host)[0]
    refused = host.run("echo ran", gpu_devices=[0])
    assert (refused.outcome, host.log(refused.key)) == ("taken", b"")
    assert refused.detail.startswith("GPU 1 is not free")
    assert host.printed("echo $CUDA_VISIBLE_DEVICES", gpu_devices=[1]) == "0\n"
    stranger.kill()
    eventually(lambda: host.heard["gpus_reported"][-1].busy == [], "a report that nobody asked for")
    assert host.printed("echo $CUDA_VISIBLE_DEVICES", gpu_devices=[0]) == "1\n"


def test_a_desktop_leaves_a_gpu_free_and_a_hidden_process_or_a_broken_driver_does_not(new_host, gpus):
    host = new_host(devices="0 1", alteration=QUICK)
    gpus.start_stranger(0, 700, name="/usr/lib/xorg/Xorg", unlisted=True)
    gpus.start_stranger(0, 160, name="/usr/libexec/gnome-remote-desktop-daemon")
    gpus.start_stranger(1, 9216, unlisted=True)
    assert busy(host) == {1: "another process uses 9 GiB of it"}
    gpus.set_cards(lost=True)
    assert busy(host) == {0: "nvidia-smi fails", 1: "nvidia-smi fails"}
    assert host.run("true").exit_code == 0


def test_its_own_jobs_share_a_gpu_until_a_stranger_joins_them(new_host, gpus):
    host = new_host(devices="0", alteration=QUICK)
    for _ in range(2):
        assert host.first_line(host.start(gpus.command_that_uses(0, 8000), gpu_devices=[0])) == "PCI_BUS_ID 0"
    assert busy(host) == {}
    gpus.start_stranger(0)
    assert host.run("true", gpu_devices=[0]).outcome == "taken"
    assert len(host.heard["ended"]) == 1


def test_a_stranger_who_comes_during_the_setup_keeps_the_gpu(new_host, gpus, tmp_path):
    host = new_host(devices="0", alteration=QUICK)
    setup = f"touch {tmp_path}/began; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    key = host.start("echo ran", gpu_devices=[0], setup=setup)
    eventually((tmp_path / "began").exists, "the setup")
    gpus.start_stranger(0)
    (tmp_path / "go").touch()
    assert (host.ending(key).outcome, host.log(key)) == ("taken", b"")


def test_of_two_tidemills_that_want_one_idle_gpu_at_once_one_gets_it(new_host, gpus):
    hosts = [new_host(name, "0", QUICK) for name in ("ada", "bob")]
    keys = {host: host.start("echo ran; exec sleep 600", gpu_devices=[0]) for host in hosts}
    (loser,) = eventually(lambda: [host for host in hosts if host.heard["ended"]], "one to give way")
    (winner,) = set(hosts) - {loser}
    assert (loser.ending(keys[loser]).outcome, winner.first_line(keys[winner])) == ("taken", "ran")
    assert (busy(loser), busy(winner)) == ({0: "another Tidemill's job has it"}, {})
    winner.send(Stop(keys[winner]))
    winner.ending(keys[winner])
    assert loser.run("true", gpu_devices=[0]).exit_code == 0


def test_a_gang_does_not_start_on_a_port_that_another_has_or_is_about_to_use(new_host):
    ada, bob = new_host("ada"), new_host("bob")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert ada.run("true", master_port=port).outcome == "taken"
    ada.first_line(ada.start("echo; exec sleep 600", master_port=port))
    assert bob.run("true", master_port=port).outcome == "taken"
