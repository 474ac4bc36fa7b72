# Debian's OpenSSH server.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) flag lines needsSystemd option set setting text;
  cfg = config.services.openssh;

  line = name: value: "${name} ${lib.concatMapStringsSep (if lib.elem name [ "Ciphers" "KexAlgorithms" "Macs" ] then "," else " ") (text "yes" "no") (lib.toList value)}";
  keysOf = user: with user.openssh.authorizedKeys; keys ++ map builtins.readFile keyFiles;
  keyFile = name: user: lib.optionalAttrs (keysOf user != [ ]) { "ssh/authorized_keys.d/${name}".text = lib.concatLines (keysOf user); };
in
{
  options.services.openssh = {
    enable = flag false "Whether to run it, as the unit `sshd`.";
    ports = option (types.listOf types.port) [ 22 ] "Where it listens.";
    openFirewall = flag true "Whether to open those in `networking.firewall`.";
    settings = set (types.nullOr (types.either setting (types.listOf setting))) "For sshd_config(5), such as `PermitRootLogin = \"yes\"`.";
    extraConfig = lines "Further lines for that.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.openssh" options.services.openssh.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.openssh-server ];
      services.openssh.settings.AuthorizedKeysFile = lib.mkDefault ".ssh/authorized_keys /etc/ssh/authorized_keys.d/%u";
      networking.firewall.allowedTCPPorts = lib.mkIf cfg.openFirewall cfg.ports;
      environment.etc = lib.concatMapAttrs keyFile config.users.users // {
        "ssh/sshd_config.d/00-store.conf".text = lib.concatLines (
          map (line "Port") cfg.ports
          ++ lib.mapAttrsToList line (lib.filterAttrs (_: value: value != null) cfg.settings)
          ++ [ cfg.extraConfig ]
        );
      };
    })
  ];
}
