# The test compiles both programs with the host's rustc, and writes objects.nix from the manual.
{
  imports = [ ./objects.nix ];
  defaults.systemd.enable = false;
  testScript = ''
    server.wait_for_file("/run/started")
    server.succeed("${./target/debug/client}")
  '';
}
