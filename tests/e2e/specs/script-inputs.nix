# Tests that a package is installed even if only the script, and no option of the machine, names it.
{ pkgs, ... }:
let
  probe = pkgs.writeShellScript "probe" "${pkgs.curl}/bin/curl --version";
in
{
  nodes.machine.systemd.enable = false;
  testScript = ''machine.succeed("${probe}")'';
  cases.direct = ''machine.succeed("${pkgs.hello}/bin/hello")'';
}
