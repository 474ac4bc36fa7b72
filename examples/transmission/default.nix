# Tests BitTorrent through NAT. The seeder opens a port in its router with UPnP, and a leecher on
# the other side of the router downloads a file from the seeder:
#
#   seeder ── VLAN 2 ── router ── VLAN 1 ── tracker, leecher
{ pkgs, lib, ... }:
let
  transmission = flags: {
    environment.systemPackages = [ pkgs.transmission-cli pkgs.transmission-daemon ];
    jobs.transmission-daemon.exec = "transmission-daemon -f --no-dht --no-lpd --no-utp -w /srv ${flags}";
  };
  # Gives a machine a public address. The default addresses are private, and a UPnP gateway refuses
  # to work if its external address is private.
  public = number: {
    networking.interfaces.eth1.ipv4.addresses = lib.mkForce [ { address = "80.0.0.${toString number}"; prefixLength = 24; } ];
  };
in
{
  name = "transmission";

  nodes.tracker = {
    imports = [ (public 1) ];
    environment.systemPackages = [ pkgs.opentracker ];
  };
  nodes.router = {
    imports = [ (public 2) ];
    virtualisation.vlans = [ 1 2 ];
    networking.nat = { enable = true; externalInterface = "eth1"; internalInterfaces = [ "eth2" ]; };
    environment.systemPackages = [ pkgs.miniupnpd ];
    # Debian's firewall rules forward only the ports that UPnP has opened. These extra rules let
    # the seeder make outgoing connections.
    systemd.services.miniupnpd.postStart = ''
      nft add rule inet filter forward iifname eth2 accept
      nft add rule inet filter forward ct state established accept
    '';
    debconf.selections = ''
      miniupnpd miniupnpd/start_daemon boolean true
      miniupnpd miniupnpd/iface string eth1
      miniupnpd miniupnpd/listen string eth2
    '';
  };
  nodes.leecher = {
    imports = [ (public 3) (transmission "--no-portmap") ];
    # The firewall stops the seeder from connecting to the leecher, so the download has to use the
    # port that UPnP has opened.
    networking.firewall.enable = true;
  };
  nodes.seeder = { nodes, ... }: {
    imports = [ (transmission "--portmap") ];
    virtualisation.vlans = [ 2 ];
    networking.defaultGateway = (lib.head nodes.router.networking.interfaces.eth2.ipv4.addresses).address;
  };

  testScript = ''
    start_all()
    seeder.succeed(
        "head -c 4M /dev/urandom > /srv/file",
        "transmission-create -t http://tracker:6969/announce -o file.torrent /srv/file",
    )
    torrent = seeder.succeed("base64 file.torrent")
    digest = seeder.succeed("transmission-show file.torrent | awk '/Hash/ { print $NF }'").strip()
    tracker.succeed(f"echo {digest} > /etc/opentracker/whitelist.txt", "systemctl restart opentracker")
    tracker.wait_for_open_port(6969)

    with subtest("the seeder opens its port in the router"):
        router.wait_for_unit("miniupnpd")
        seeder.start_job("transmission-daemon")
        router.wait_until_succeeds("nft list ruleset | grep '51413 dnat ip to 192.168.2.3:51413'")
        leecher.wait_for_open_port(51413, addr="80.0.0.2")

    with subtest("the leecher finds it through the tracker, and downloads"):
        seeder.wait_until_succeeds("transmission-remote --add file.torrent")
        seeder.wait_until_succeeds("transmission-remote -t 1 --info-trackers | grep 'Got a list'")
        leecher.succeed(f"base64 -d > file.torrent <<< '{torrent}'")
        leecher.wait_until_succeeds("transmission-remote --add file.torrent")
        leecher.wait_until_succeeds("transmission-remote -t 1 --info | grep 'Percent Done: 100%'")
        t.assertEqual(leecher.succeed("sha256sum /srv/file"), seeder.succeed("sha256sum /srv/file"))
  '';
}
