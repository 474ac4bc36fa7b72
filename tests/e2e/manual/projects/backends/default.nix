# Saves each machine's kernel command line.
# The test in manual/machines.rs writes backends.nix from an example in the manual.
{
  imports = [ ./backends.nix ];
  defaults.systemd.enable = false;
  nodes.other = { };
  testScript = ''
    # The test puts a new number here, so that no cached result is used: NONCE
    start_all()
    for node in machines:
        (driver.out_dir / node.name).write_text(node.succeed("cat /proc/cmdline"))
  '';
}
