# Names and addresses, as NixOS tests have them.
{
  config,
  lib,
  name,
  nodes,
  ...
}:
let
  inherit (lib) mkOption types;
  inherit (config.virtualisation) nodeNumber vlans;

  primary = address: lib.optionalString (vlans != [ ]) (address (toString (lib.head vlans)) (toString nodeNumber));

  hostLines =
    nodeName: node:
    let
      names = toString (lib.unique [ node.networking.hostName nodeName ]);
      addresses = lib.filter (address: address != "") [
        node.networking.primaryIPAddress
        node.networking.primaryIPv6Address
      ];
    in
    map (address: "${address} ${names}") (if addresses == [ ] && nodeName == name then [ "127.0.1.1" ] else addresses);
in
{
  options.networking = {
    hostName = mkOption {
      type = types.strMatching "[[:alnum:]_][[:alnum:]_.-]{0,62}";
      default = name;
      description = "The machine's name for itself. By default it is that of its node.";
    };
    primaryIPAddress = mkOption {
      type = types.str;
      default = primary (vlan: node: "192.168.${vlan}.${node}");
      description = "The address that the machine's name stands for: by default, that of eth1.";
    };
    primaryIPv6Address = mkOption {
      type = types.str;
      default = primary (vlan: node: "2001:db8:${vlan}::${node}");
      description = "Likewise for IPv6.";
    };
    extraHosts = mkOption {
      type = types.lines;
      default = "";
      description = "Further lines for /etc/hosts.";
    };
  };

  config.environment.etc = {
    hostname.text = lib.mkDefault "${config.networking.hostName}\n";
    hosts.text = lib.mkDefault (
      lib.concatLines (
        [ "127.0.0.1 localhost" "::1 localhost" ]
        ++ lib.concatLists (lib.mapAttrsToList hostLines nodes)
        ++ [ config.networking.extraHosts ]
      )
    );
  };
}
