# A test of two machines. Run it with `store vm`, or open a Python prompt on its machines with `store vm -i`.
{ pkgs, ... }:
{
  name = "web";

  nodes.server = {
    # Every Debian package is available as pkgs.NAME. Its services start at boot, as they do on Debian.
    environment.systemPackages = [ pkgs.nginx ];
  };

  nodes.client = {
    # A machine without systemd boots several times as fast.
    systemd.enable = false;
    environment.systemPackages = [ pkgs.curl ];
  };

  testScript = ''
    start_all()
    server.wait_for_unit("nginx")
    server.wait_for_open_port(80)

    with subtest("the page is served"):
        assert "Welcome to nginx" in client.succeed("curl -sSf http://server/")

    with subtest("not across a partition"):
        net.partition([client], [server])
        client.fail("curl -sSf --max-time 1 http://server/")
  '';
}
