# Tests routing, NAT and a firewall on two VLANs with a router between them, and then the network
# faults that a script can inject.
{ pkgs, lib, ... }:
let
  # Only guests get a tagged VLAN. A container uses the host's kernel, which may lack 802.1Q.
  tagged = address: { config, ... }: {
    networking = lib.mkIf (config.virtualisation.backend == "qemu") {
      vlans.tagged = { id = 7; interface = "eth1"; };
      interfaces.tagged.ipv4.addresses = [ { inherit address; prefixLength = 24; } ];
    };
  };
in
{
  defaults = {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ fping nftables socat ];
  };
  nodes = {
    inner = { nodes, ... }: {
      networking.defaultGateway = nodes.router.networking.primaryIPAddress;
      networking.defaultGateway6 = nodes.router.networking.primaryIPv6Address;
      imports = [ (tagged "10.7.0.1") ];
      jobs.echo.exec = "exec socat TCP-LISTEN:7,fork,reuseaddr EXEC:cat";
    };
    outer = {
      virtualisation.vlans = [ 2 ];
      networking.interfaces.eth1.ipv6.routes = [ { address = "2001:db8:1::"; prefixLength = 64; via = "2001:db8:2::3"; } ];
      networking.firewall = { enable = true; allowedTCPPorts = [ 80 ]; rejectPackets = true; };
      jobs = lib.genAttrs [ "80" "81" ] (port: { exec = "exec socat TCP-LISTEN:${port},fork,reuseaddr SYSTEM:'echo $SOCAT_PEERADDR'"; });
    };
    router = {
      virtualisation.vlans = [ 1 2 ];
      networking.nat = {
        enable = true;
        internalInterfaces = [ "eth1" ];
        externalInterface = "eth2";
        forwardPorts = [ { sourcePort = 7007; destination = "192.168.1.1:7"; } ];
      };
      boot.kernel.sysctl."net.ipv6.conf.all.forwarding" = true;
      imports = [ (tagged "10.7.0.3") ];
      jobs.listener.exec = "exec socat -u UDP4-RECV:5000,ip-add-membership=239.1.2.3:eth1 OPEN:/tmp/heard,creat,append";
    };
  };
  testScript = { nodes, ... }: ''
    def reaches(source, address, retries=1):
        return source.execute(f"fping -r{retries} -t400 {address}")[0] == 0

    def times(source, address, count):
        listed = source.execute(f"fping -q -p10 -t1500 -C{count} {address} 2>&1")[1].split(" : ")[1]
        return [float(time) for time in listed.split() if time != "-"]

    net.capture()
    start_all()
    outer.wait_for_open_port(80)
    outer.wait_for_open_port(81)
    inner.wait_for_open_port(7)

    with subtest("routes, NAT and the firewall"):
        t.assertEqual(inner.succeed("socat -u TCP4:outer:80 -"), "192.168.2.3\n")
        inner.fail("socat -u TCP4:outer:81 -")
        t.assertEqual(outer.succeed("echo in | socat -t9 - TCP:192.168.2.3:7007"), "in\n")
        outer.fail("fping -r0 192.168.1.1")
        inner.wait_until_succeeds("fping -6 outer", timeout=60)

    with subtest("tagged frames and multicast"):
        ${lib.optionalString (nodes.inner.networking.vlans != { }) "assert reaches(inner, '10.7.0.3', 8)"}
        router.wait_for_file("/tmp/heard")
        inner.succeed("echo all | socat -u - UDP4-DATAGRAM:239.1.2.3:5000")
        router.wait_until_succeeds("grep all /tmp/heard")
        packet = net.wait_for_packet(source=inner, to=router, port=5000)
        t.assertEqual((packet["protocol"], packet["address"]), ("udp", "239.1.2.3"))
        t.assertRaises(AssertionError, net.wait_for_packet, to=outer, port=5000, timeout=0.1)

    with subtest("faults"):
        net.partition([inner], [outer])
        assert not reaches(inner, "192.168.2.2") and reaches(inner, "192.168.1.3", 8)
        net.heal()
        net.cut(router, inner)
        assert not reaches(inner, "192.168.1.3")
        net.wait_for_packet(inner, router, protocol="icmp", timeout=0)
        net.heal()
        net.delay(inner, router, ms=50)
        net.delay(inner, router, ms=50, jitter_ms=5)
        t.assertGreaterEqual(min(times(inner, "192.168.1.3", 5)), 190)
        net.heal()
        net.loss(inner, router, 0.3)
        t.assertIn(len(times(inner, "192.168.1.3", 100)), range(25, 75))
        net.heal()
        t.assertRaisesRegex(MachineError, "from 0 to 1", net.loss, inner, router, 10)
        inner.block()
        assert not reaches(router, "192.168.1.1")
        inner.unblock()
        router.wait_until_succeeds("fping 192.168.1.1")
  '';
}
