# Measures the coverage of a systemd unit whose counters are hard to reach. The unit runs as another
# user, has its own /tmp and /dev, and runs its last command only while the machine shuts down.
{ pkgs, ... }:
let
  inherit (import ./packages.nix { inherit pkgs; }) app;
in
{
  nodes.machine.systemd.services.words = {
    wantedBy = [ "multi-user.target" ];
    serviceConfig = {
      Type = "oneshot";
      RemainAfterExit = true;
      ExecStart = "${app}/bin/app left";
      ExecStop = "${app}/bin/app stopped";
      DynamicUser = true;
      PrivateDevices = true;
      SystemCallFilter = "@system-service";
    };
  };
  testScript = ''
    machine.wait_for_unit("words")
    machine.execute("systemctl poweroff", check_return=False)
    machine.wait_for_shutdown()
  '';
}
