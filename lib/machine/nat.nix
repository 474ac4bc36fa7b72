# `networking.nat`, which makes a machine a router with network address translation (NAT).
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    boolOption
    interfaceName
    ipv4
    ipv6
    listOption
    nullableOption
    option
    requiredOption
    stringMatching
    submoduleOf
    ;
  inherit (config.networking) nat;

  portForward = submoduleOf {
    sourcePort = requiredOption types.port "The port of the external interface to forward.";
    destination = requiredOption (stringMatching "ADDRESS:PORT" "([0-9.]+|\\[[[:xdigit:]:]+]):[0-9]+") "The internal address and port to which packets are forwarded.";
    proto = option (types.enum [
      "tcp"
      "udp"
    ]) "tcp" "The protocol to forward.";
  };

  # `selector` is "iifname" for the incoming interface, or "oifname" for the outgoing interface.
  matchExternal =
    selector: lib.optionalString (nat.externalInterface != null) "${selector} \"${nat.externalInterface}\" ";
  matchInternalInterfaces = map (name: "iifname \"${name}\"") nat.internalInterfaces;
  translateSource = if nat.externalIP == null then "masquerade" else "snat ip to ${nat.externalIP}";
  ipv4Rules = map (match: "meta nfproto ipv4 ${match} ${matchExternal "oifname"}${translateSource}") (
    matchInternalInterfaces ++ map (network: "ip saddr ${network}") nat.internalIPs
  );
  ipv6Rules = map (match: "meta nfproto ipv6 ${match} ${matchExternal "oifname"}masquerade") (
    matchInternalInterfaces ++ map (network: "ip6 saddr ${network}") nat.internalIPv6s
  );
  forwardRule =
    {
      proto,
      sourcePort,
      destination,
    }:
    let
      family = if lib.hasPrefix "[" destination then "ip6" else "ip";
    in
    "${matchExternal "iifname"}fib daddr type local ${proto} dport ${toString sourcePort} dnat ${family} to ${destination}";
  chain =
    hook: priority: rules:
    "chain ${hook} {\ntype nat hook ${hook} priority ${priority};\n${lib.concatLines rules}}\n";
  chains =
    chain "prerouting" "dstnat" (map forwardRule nat.forwardPorts)
    + chain "postrouting" "srcnat" (ipv4Rules ++ lib.optionals nat.enableIPv6 ipv6Rules);
in
{
  options.networking.nat = {
    enable = boolOption false "Whether the machine routes IPv4 packets, with network address translation (NAT).";
    enableIPv6 = boolOption false "Whether NAT applies to IPv6 packets as well as to IPv4 packets.";
    externalInterface = nullableOption interfaceName "The interface that leads to the outside of the NAT. By default, packets are translated whichever interface they leave through.";
    externalIP = nullableOption ipv4 "The source address that NAT gives to outgoing packets. The default is the address of the outgoing interface.";
    internalInterfaces = listOption interfaceName "The interfaces on the inside of the NAT. Packets that arrive on them get their source address translated.";
    internalIPs = listOption types.str "IPv4 networks on the inside of the NAT, such as `192.168.1.0/24`.";
    internalIPv6s = listOption types.str "IPv6 networks on the inside of the NAT, such as `2001:db8:1::/64`.";
    forwardPorts = listOption portForward "Ports of the external interface to forward to internal machines.";
  };

  config = lib.mkIf nat.enable (
    lib.mkMerge [
      (import ./nftables.nix { inherit config lib pkgs; } "nat" chains)
      {
        boot.kernel.sysctl = {
          "net.ipv4.ip_forward" = lib.mkDefault true;
          "net.ipv6.conf.all.forwarding" = lib.mkIf nat.enableIPv6 (lib.mkDefault true);
        };
      }
    ]
  );
}
