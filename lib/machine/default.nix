# The modules that every machine has.
{
  imports = [
    ./apt.nix
    ./boot.nix
    ./checks.nix
    ./container.nix
    ./coverage.nix
    ./environment.nix
    ./file-systems.nix
    ./firewall.nix
    ./jobs.nix
    ./monitoring.nix
    ./nat.nix
    ./networking.nix
    ./systemd.nix
    ./systemd-boot.nix
    ./users.nix
    ./virtualisation.nix

    ./services/httpd.nix
    ./services/mysql.nix
    ./services/nfs.nix
    ./services/nginx.nix
    ./services/openssh.nix
    ./services/postgresql.nix
    ./services/xserver.nix
  ];
}
