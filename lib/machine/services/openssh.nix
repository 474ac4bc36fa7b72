# `services.openssh`, which configures Debian's OpenSSH server with the options that NixOS has for it.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../../modules/option-helpers.nix)
    attrsOption
    boolOption
    formatSetting
    linesOption
    needsSystemd
    option
    setting
    ;
  cfg = config.services.openssh;

  settingLine =
    name: value:
    let
      separator =
        if
          lib.elem name [
            "Ciphers"
            "KexAlgorithms"
            "Macs"
          ]
        then
          ","
        else
          " ";
    in
    "${name} ${lib.concatMapStringsSep separator (formatSetting "yes" "no") (lib.toList value)}";
  keysOf = user: user.openssh.authorizedKeys.keys ++ map builtins.readFile user.openssh.authorizedKeys.keyFiles;
  authorizedKeysFile =
    name: user:
    lib.optionalAttrs (keysOf user != [ ]) {
      "ssh/authorized_keys.d/${name}".text = lib.concatLines (keysOf user);
    };
in
{
  options.services.openssh = {
    enable = boolOption false "Whether to run the OpenSSH server, as the unit `sshd`.";
    ports = option (types.listOf types.port) [ 22 ] "The ports on which the SSH server listens.";
    openFirewall = boolOption true "Whether to open the SSH server's ports in `networking.firewall`.";
    settings = attrsOption (types.nullOr (types.either setting (types.listOf setting))) "Settings for sshd_config(5), such as `PermitRootLogin = \"yes\"`.";
    extraConfig = linesOption "Additional lines for sshd_config(5).";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.openssh" options.services.openssh.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.openssh-server ];
      services.openssh.settings.AuthorizedKeysFile = lib.mkDefault ".ssh/authorized_keys /etc/ssh/authorized_keys.d/%u";
      networking.firewall.allowedTCPPorts = lib.mkIf cfg.openFirewall cfg.ports;
      environment.etc = lib.concatMapAttrs authorizedKeysFile config.users.users // {
        "ssh/sshd_config.d/00-store.conf".text = lib.concatLines (
          map (settingLine "Port") cfg.ports
          ++ lib.mapAttrsToList settingLine (lib.filterAttrs (_: value: value != null) cfg.settings)
          ++ [ cfg.extraConfig ]
        );
      };
    })
  ];
}
