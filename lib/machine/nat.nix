# A router that hides its inner networks behind its own address.
{ config, lib, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) flag interfaceName ipv4 list matching option optional record required;
  inherit (config.networking) nat;

  forward = record {
    sourcePort = required types.port "A port of the external interface.";
    destination = required (matching "ADDRESS:PORT" "([0-9.]+|\\[[[:xdigit:]:]+]):[0-9]+") "Where it leads.";
    proto = option (types.enum [ "tcp" "udp" ]) "tcp" "The protocol.";
  };

  external = direction: lib.optionalString (nat.externalInterface != null) "${direction} \"${nat.externalInterface}\" ";
  hide = if nat.externalIP == null then "masquerade" else "snat ip to ${nat.externalIP}";
  inner = map (name: "iifname \"${name}\"") nat.internalInterfaces;
  outgoing =
    map (it: "meta nfproto ipv4 ${it} ${external "oifname"}${hide}") (inner ++ map (it: "ip saddr ${it}") nat.internalIPs)
    ++ lib.optionals nat.enableIPv6 (
      map (it: "meta nfproto ipv6 ${it} ${external "oifname"}masquerade") (inner ++ map (it: "ip6 saddr ${it}") nat.internalIPv6s)
    );
  incoming = map (
    it:
    "${external "iifname"}fib daddr type local ${it.proto} dport ${toString it.sourcePort} dnat ${if lib.hasPrefix "[" it.destination then "ip6" else "ip"} to ${it.destination}"
  ) nat.forwardPorts;
  chain = hook: priority: rules: "chain ${hook} {\ntype nat hook ${hook} priority ${priority};\n${lib.concatLines rules}}\n";
in
{
  options.networking.nat = {
    enable = flag false "Whether to route, and to translate addresses.";
    enableIPv6 = flag false "Whether to do so for IPv6 too.";
    externalInterface = optional interfaceName "The interface that leads out. By default, any.";
    externalIP = optional ipv4 "The address to hide behind. By default, that of the interface.";
    internalInterfaces = list interfaceName "What comes in on these is translated.";
    internalIPs = list types.str "So is what comes from these networks, such as `192.168.1.0/24`.";
    internalIPv6s = list types.str "Likewise for IPv6.";
    forwardPorts = list forward "Ports that lead in.";
  };

  config = lib.mkIf nat.enable (lib.mkMerge [
    (import ./nftables.nix { inherit config lib pkgs; } "nat" (chain "prerouting" "dstnat" incoming + chain "postrouting" "srcnat" outgoing))
    {
      boot.kernel.sysctl = {
        "net.ipv4.ip_forward" = lib.mkDefault true;
        "net.ipv6.conf.all.forwarding" = lib.mkIf nat.enableIPv6 (lib.mkDefault true);
      };
    }
  ]);
}
