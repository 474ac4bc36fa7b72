# Runs a rebuilt nginx. The test in manual/variants.rs copies this directory over a copy of
# ../variants, and writes chatty.nix and from-source.nix from examples in the manual.
{
  imports = [ ./chatty.nix ];
  nodes.machine = { pkgs, ... }: {
    imports = [ ./from-source.nix ];
    systemd.enable = false;
    environment.systemPackages = [ (import ./server.nix { inherit pkgs; }) ];
  };
  testScript = ''print(machine.succeed("server; nginx -v"))'';
}
