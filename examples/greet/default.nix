# Builds a C server, and calls it with curl from a second machine. Run it with `store vm examples/greet`.
{ pkgs, ... }:
let
  greetd = pkgs.callPackage ./greetd.nix { };
in
{
  name = "greet";
  defaults.systemd.enable = false;

  nodes.server.jobs.greetd.exec = "${greetd}/bin/greetd 8080";
  nodes.client.environment.systemPackages = [ pkgs.curl ];

  testScript = ''
    import zlib

    start_all()
    server.wait_for_open_port(8080)

    client.succeed("curl -sf -d name=Ada http://server:8080/")
    answer = client.succeed("curl -sf http://server:8080/")
    assert answer == f"Hello, Ada! ({zlib.crc32(b'Ada'):08x})\n", answer

    client.fail("curl -sf -d nothing http://server:8080/")
  '';
}
