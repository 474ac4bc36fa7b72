# `networking.firewall`, which filters a machine's incoming packets with nftables.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    interfaceName
    linesOption
    listOption
    requiredOption
    submoduleOf
    ;
  inherit (config.networking) firewall;

  portRange = submoduleOf {
    from = requiredOption types.port "The first port of the range.";
    to = requiredOption types.port "The last port of the range.";
  };
  portOptions = {
    allowedTCPPorts = listOption types.port "TCP ports on which the firewall accepts connections.";
    allowedUDPPorts = listOption types.port "UDP ports on which the firewall accepts packets.";
    allowedTCPPortRanges = listOption portRange "Ranges of TCP ports on which the firewall accepts connections.";
    allowedUDPPortRanges = listOption portRange "Ranges of UDP ports on which the firewall accepts packets.";
  };

  # `condition` goes in front of each rule. `allowed` holds the values of `portOptions`.
  acceptRules =
    condition: allowed:
    let
      showRange = range: "${toString range.from}-${toString range.to}";
      rulesFor =
        protocol: ports: ranges:
        map (port: "${condition}${protocol} dport ${port} accept") (map toString ports ++ map showRange ranges);
    in
    rulesFor "tcp" allowed.allowedTCPPorts allowed.allowedTCPPortRanges
    ++ rulesFor "udp" allowed.allowedUDPPorts allowed.allowedUDPPortRanges;

  rules = [
    "type filter hook input priority filter; policy drop;"
    "ct state established,related accept"
  ]
  ++ map (name: "iifname \"${name}\" accept") ([ "lo" ] ++ firewall.trustedInterfaces)
  ++ acceptRules "" firewall
  ++ lib.concatLists (lib.mapAttrsToList (name: acceptRules "iifname \"${name}\" ") firewall.interfaces)
  ++ lib.optionals firewall.allowPing [
    "icmp type echo-request accept"
    "icmpv6 type echo-request accept"
  ]
  # IPv6 needs ICMPv6 for neighbour discovery.
  ++ [
    "icmpv6 type != echo-request accept"
    firewall.extraInputRules
  ]
  ++ lib.optionals firewall.rejectPackets [
    "meta l4proto tcp reject with tcp reset"
    "reject"
  ];
in
{
  options.networking.firewall = portOptions // {
    enable = boolOption false "Whether to enable the firewall, which drops incoming packets unless they belong to an existing connection or an option allows them.";
    allowPing = boolOption true "Whether the firewall lets the machine answer pings.";
    rejectPackets = boolOption false "Whether the firewall rejects unwanted packets with an error, instead of dropping them silently.";
    trustedInterfaces = listOption interfaceName "Network interfaces on which the firewall accepts all packets.";
    interfaces =
      attrsOption (submoduleOf portOptions) "Ports to open on one network interface only, by the name of the interface. Each entry takes `allowedTCPPorts`, `allowedUDPPorts`, `allowedTCPPortRanges` and `allowedUDPPortRanges`."
      // {
        visible = "shallow";
      };
    extraInputRules = linesOption "Additional rules for the firewall's input chain, in the syntax of nft(8).";
  };

  config = lib.mkIf firewall.enable (
    import ./nftables.nix { inherit config lib pkgs; } "firewall" "chain input {\n${lib.concatLines rules}}"
  );
}
