{ pkgs }:
{
  machine.environment.systemPackages = [ pkgs.ca-certificates pkgs.curl ];
  ansible = { playbook = ./site.yml; extraVars.answer = 42; };
}
