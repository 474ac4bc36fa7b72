{ pkgs, ... }:
let
  inherit (import ./packages.nix { inherit pkgs; }) app;
  say = word: "server.succeed('touch /run/busy; echo ${word} > /run/words; while [ -e /run/busy ]; do sleep 0.05; done')";
in
{
  defaults = { systemd.enable = false; environment.systemPackages = [ app ]; };
  nodes.server.jobs.app.exec = [ "${app}/bin/app" ];
  nodes.client = { };
  testScript = ''
    start_all()
    server.wait_for_file("/run/words")
    ${say "shared"}
  '';
  cases.left = [ (say "left") "pass # 1" ];
  cases.both = [ (say "left") "client.succeed('app right')" ];
  cases.kill = [ "${say "killed"}; server.sleep(0.5); server.kill_job('app', 'KILL')" ];
  cases.crash = [ "${say "crashed"}; server.crash()" ];
  cases.reboot = [ "server.reboot()" ];
}
