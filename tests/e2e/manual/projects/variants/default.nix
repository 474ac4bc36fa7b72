# Runs `server` with each of its three bugs. The bugs fail the test only in a build with sanitizers.
{ pkgs, lib, ... }:
{
  nodes.machine = {
    systemd.enable = false;
    virtualisation.backend = "container";
    environment.systemPackages = [ (import ./server.nix { inherit pkgs; }) ];
  };
  testScript = ''print(machine.succeed("server"))'';
  cases = lib.genAttrs [ "library-heap" "library-overflow" "server-overflow" ] (fault: ''machine.succeed("server ${fault}")'');
}
