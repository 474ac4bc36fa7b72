{ pkgs }:
{
  machine.environment.systemPackages = [ pkgs.ca-certificates pkgs.curl ];
  puppet = { manifest = ./site.pp; hiera = ./hiera/hiera.yaml; };
}
