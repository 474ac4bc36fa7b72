# A filter for what comes in.
{ config, lib, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) flag interfaceName lines list record required set;
  inherit (config.networking) firewall;

  range = record {
    from = required types.port "The first port.";
    to = required types.port "The last.";
  };
  ports = {
    allowedTCPPorts = list types.port "TCP ports that are open.";
    allowedUDPPorts = list types.port "UDP ports that are open.";
    allowedTCPPortRanges = list range "Ranges of those.";
    allowedUDPPortRanges = list range "Ranges of those.";
  };

  open =
    condition: it:
    let
      rules = protocol: single: ranges:
        map (port: "${condition}${protocol} dport ${port} accept") (map toString single ++ map (range: "${toString range.from}-${toString range.to}") ranges);
    in
    rules "tcp" it.allowedTCPPorts it.allowedTCPPortRanges ++ rules "udp" it.allowedUDPPorts it.allowedUDPPortRanges;

  rules =
    [ "type filter hook input priority filter; policy drop;" "ct state established,related accept" ]
    ++ map (name: "iifname \"${name}\" accept") ([ "lo" ] ++ firewall.trustedInterfaces)
    ++ open "" firewall
    ++ lib.concatLists (lib.mapAttrsToList (name: open "iifname \"${name}\" ") firewall.interfaces)
    ++ lib.optionals firewall.allowPing [ "icmp type echo-request accept" "icmpv6 type echo-request accept" ]
    # IPv6 finds its neighbours with these.
    ++ [ "icmpv6 type != echo-request accept" firewall.extraInputRules ]
    ++ lib.optionals firewall.rejectPackets [ "meta l4proto tcp reject with tcp reset" "reject" ];
in
{
  options.networking.firewall = ports // {
    enable = flag false "Whether to drop what comes in unasked.";
    allowPing = flag true "Whether it answers a ping.";
    rejectPackets = flag false "Whether to refuse rather than to drop.";
    trustedInterfaces = list interfaceName "Interfaces on which all is open.";
    interfaces = set (record ports) "Ports that are open on one interface, with the same four options." // { visible = "shallow"; };
    extraInputRules = lines "Further rules, for nft(8).";
  };

  config = lib.mkIf firewall.enable (
    import ./nftables.nix { inherit config lib pkgs; } "firewall" "chain input {\n${lib.concatLines rules}}"
  );
}
