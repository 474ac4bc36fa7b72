# Saves each machine's kernel command line. The test writes backends.nix from the manual.
{
  imports = [ ./backends.nix ];
  defaults.systemd.enable = false;
  nodes.other = { };
  testScript = ''
    # The test puts a new number here, so that no result is remembered: NONCE
    start_all()
    for node in machines:
        (driver.out_dir / node.name).write_text(node.succeed("cat /proc/cmdline"))
  '';
}
