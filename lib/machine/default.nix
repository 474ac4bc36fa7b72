# The modules that every machine has.
{
  imports = [
    ./environment.nix
    ./jobs.nix
    ./networking.nix
    ./system.nix
  ];
}
