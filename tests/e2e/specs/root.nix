# Tests that a machine's root file system looks like a normal installation of Debian.
{ pkgs, lib, ... }:
{
  nodes.machine = {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ python3 passwd fping ];
  };
  testScript = { nodes, ... }: ''
    def check(command, expected):
        output = machine.succeed(command).strip()
        assert output == expected, (command, output)

    check("cut -d. -f1 /etc/debian_version", "13")
    check("dpkg --audit; dpkg --verify", "")

    # A store object cannot hold owners, special modes, hard links or capabilities. `store` keeps them
    # in a separate table, and has to apply that table in the machine.
    check("stat -c '%a %U:%G' /etc/shadow /usr/bin/su /usr/bin/chage /tmp /root | xargs",
          "640 root:shadow 4755 root:root 2755 root:shadow 1777 root:root 700 root:root")
    machine.succeed("test /usr/bin/perl -ef /usr/bin/perl5.*")
    check("getcap /usr/bin/fping", "/usr/bin/fping cap_net_raw=ep")
    nobody = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    check(f"{nobody} fping 127.0.0.1", "127.0.0.1 is alive")
    machine.fail(f"{nobody} cat /etc/shadow")
    check("readlink /etc/alternatives/awk", "/usr/bin/mawk")
    machine.fail("test -e /usr/sbin/policy-rc.d -o -e /.store")

    # Python accepts the installed .pyc files as up to date, and writes no new ones.
    log = machine.succeed("python3 -v -c 'import json, argparse, email.message' 2>&1")
    assert "argparse.cpython-313.pyc matches" in log and "stale" not in log and "# created" not in log, log
    check("find /usr /etc -name '*.pyc' -newermt @2", "")

    machine.succeed("useradd -m ada && mv /usr/share/doc /usr/share/moved && rm /usr/bin/fping")
    machine.fail("touch /nix/store/x")
  '' + lib.optionalString (nodes.machine.virtualisation.backend == "qemu") ''
    check("stat -c %h /usr/bin/perl", "2")
  '';
}
