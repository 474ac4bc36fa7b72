# Runs two programs that were instrumented outside `store`. The test in manual/variants.rs compiles
# them with the host's rustc, and writes objects.nix from an example in the manual.
{
  imports = [ ./objects.nix ];
  defaults.systemd.enable = false;
  testScript = ''
    server.wait_for_file("/run/started")
    server.succeed("${./target/debug/client}")
  '';
}
