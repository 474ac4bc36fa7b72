# Returns the machine configuration that loads `rules` into the nftables table `name` at each boot.
# With systemd, a service called `name` loads the table. Without systemd, a boot script does.
{
  config,
  lib,
  pkgs,
}:
name: rules:
let
  file = "nftables.d/${name}.nft";
in
{
  environment.systemPackages = [ pkgs.nftables ];
  environment.etc.${file}.text = "table inet ${name} {\n${rules}\n}\n";
  boot.scripts."networking.${name}" = lib.mkIf (!config.systemd.enable) { text = "nft --file /etc/${file}"; };
  systemd.services.${name} = lib.mkIf config.systemd.enable {
    description = "The rules of networking.${name}";
    wantedBy = [ "sysinit.target" ];
    before = [ "sysinit.target" ];
    unitConfig.DefaultDependencies = false;
    serviceConfig = {
      Type = "oneshot";
      RemainAfterExit = true;
      ExecStart = "/usr/sbin/nft --file /etc/${file}";
      ExecStop = "/usr/sbin/nft delete table inet ${name}";
    };
  };
}
