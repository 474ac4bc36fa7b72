# Tests that a machine reaches only the machines on its own VLANs, and sees only its own store objects.
{ pkgs, ... }:
{
  defaults = {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ python3 passwd fping ];
  };
  nodes = {
    a.environment.etc.private.source = pkgs.writeText "private" "a's own";
    b-b = { nodes, ... }: {
      virtualisation.vlans = [ 1 2 ];
      environment.variables.PEER = nodes.a.networking.primaryIPAddress;
    };
    c.virtualisation.vlans = [ 2 ];
  };
  testScript = ''
    start_all()
    assert [m.succeed("hostname").strip() for m in machines] == ["a", "b-b", "c"]
    assert b_b.succeed("echo $PEER; cat /sys/class/net/eth2/address") == "192.168.1.1\n52:54:00:12:02:02\n"
    a.succeed("fping -4 b-b", "fping -6 b-b")
    c.succeed("fping 192.168.2.2 2001:db8:2::2")
    a.fail("fping -r0 c")
    assert a.succeed("grep -c eth /proc/net/route") == "1\n"

    private = a.succeed("readlink /etc/private").strip()
    assert a.succeed(f"cat {private}") == "a's own"
    c.fail(f"test -e {private}", "ls /nix/store | grep private")
    assert len({m.succeed("head -c 16 /dev/urandom | base64") for m in machines}) == 3
  '';
}
