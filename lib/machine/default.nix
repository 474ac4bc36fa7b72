# Imports the modules that declare all options of a machine.
{
  imports = [
    ./apt.nix
    ./boot.nix
    ./container.nix
    ./coverage.nix
    ./environment.nix
    ./file-systems.nix
    ./firewall.nix
    ./image.nix
    ./impersonate.nix
    ./jobs.nix
    ./module-options.nix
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
