# The test copies this folder over ../variants, and writes chatty.nix and from-source.nix from the manual.
{
  imports = [ ./chatty.nix ];
  nodes.machine = { pkgs, ... }: {
    imports = [ ./from-source.nix ];
    systemd.enable = false;
    environment.systemPackages = [ (import ./server.nix { inherit pkgs; }) ];
  };
  testScript = ''print(machine.succeed("server; nginx -v"))'';
}
