# Tests watches, which report or suspend a program when it reaches a function or a line. script.py runs
# first. Each file in cases/ then runs in its own fork of the machines, with script.py's variables.
{ pkgs, ... }:
let
  programs = import ./programs.nix { inherit pkgs; };
in
{
  name = "watches";
  globalTimeout = 600;
  defaults = {
    systemd.enable = false;
    environment.systemPackages = [ programs ];
    jobs.shop.exec = "mkfifo /run/in; exec shop0 serve /run/in >/run/out";
  };
  nodes.one.virtualisation.cores = 2;
  nodes.two.monitoring.deny = [ pkgs.gzip "shop2" "shop-fixed" "*/bin/bank?" ];
  testScript = ''PROGRAMS, SOURCES = "${programs}", "${./src}"'' + "\n" + builtins.readFile ./script.py;
  cases = builtins.mapAttrs (_: name: ./cases + "/${name}.py") {
    agreement = "agreement";
    errors = "errors";
    looking = "looking";
    order = "order";
    reflection = "reflection";
    suspending = "suspending";
  };
}
