"""Tests of the pytest plugin, which gives each test its own copy of the prepared machines.

python.rs runs this file as test_it.py, and checks each outcome. The last three tests must not pass.
"""

import socket

import pytest


@pytest.mark.parametrize("name", ["first", "second"])
def test_starts_from_the_prepared_state(machine, name):
    assert machine.succeed("cat /root/state") == "prepared\n"
    machine.succeed(f"echo {name} >/root/state")


def test_files_and_ports_reach_the_host(network, tmp_path):
    machine = network.machine
    machine.copy_from_host(__file__, "/root/folder/")
    machine.copy_from_machine("/root/folder")
    assert "import socket" in (tmp_path / "folder/test_it.py").read_text()
    serve = "IO::Socket::INET->new(LocalPort => 80, Listen => 1)"
    serve = f'$s = {serve}; while ($c = $s->accept) {{ print $c "hello"; close $c }}'
    machine.execute(f"perl -MIO::Socket::INET -e '{serve}'", check_output=False)
    machine.wait_for_open_port(80)
    with socket.create_connection(("127.0.0.1", machine.forward_port(0, 80))) as client:
        assert client.recv(9) == b"hello"
    with pytest.raises(AttributeError, match="there are: machine"):
        network.server.succeed("true")


def test_fails(machine):
    machine.succeed("echo why >&2; false")


def test_a_panic_fails_the_test(machine):
    with pytest.raises(BaseException, match="panic"):
        machine.succeed("echo c >/proc/sysrq-trigger")


@pytest.mark.store_spec("broken.nix")
def test_a_broken_spec(network):
    raise AssertionError("it is not to run")
