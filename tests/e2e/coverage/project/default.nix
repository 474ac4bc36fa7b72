# The sample system test. The program `app` on `server` reads words from a pipe, and each word runs
# the line of lib/word.c that has that word as its label. `say` sends a word and waits until it is
# handled. coverage/variants.rs expects `nodes.client` on line 12, and coverage.rs edits the `pass` step.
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
  # Once the program is blocked on its pipe again (state S), it has counted its whole loop.
  cases.kill = [ "${say "killed"}; server.wait_until_succeeds(\"grep -qs '(app) S' /proc/[0-9]*/stat\"); server.kill_job('app', 'KILL')" ];
  cases.crash = [ "${say "crashed"}; server.crash()" ];
  cases.reboot = [ "server.reboot()" ];
}
