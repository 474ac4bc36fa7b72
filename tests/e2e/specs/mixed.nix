# Tests that a container (`box`) and a QEMU guest can share one network. It is run with
# `--backend container`.
{ pkgs, ... }:
{
  defaults = {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ fping nftables socat ];
    jobs.echo.exec = "exec socat -t9 TCP6-LISTEN:7,fork,reuseaddr EXEC:cat";
  };
  nodes.box = { };
  nodes.guest = {
    virtualisation.backend = "qemu";
    boot.kernelModules = [ "dummy" ];
  };
  testScript = ''
    net.capture()
    start_all()
    assert box.succeed("uname -r").strip() == os.uname().release
    guest.set_clock(2e9)
    for source, target in [(box, guest), (guest, box)]:
        target.wait_for_open_port(7)
        for version in "46":
            source.succeed(f"head -c 1M /dev/urandom >/tmp/sent; socat -t9 - TCP{version}:{target.name}:7 </tmp/sent | cmp - /tmp/sent")
    box.succeed(r"printf '\xff\xff\xff\xff\xff\xff\x02\0\0\0\0\x01\x81\0\0\x07\x88\xb5tagged' | socat -u - INTERFACE:eth1")
    net.partition([box], [guest])
    box.fail("fping -r1 -t200 guest")
  '';
}
