# Names, addresses and routes, as NixOS tests have them.
{
  config,
  lib,
  name,
  nodes,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ./common.nix) derived interfaceName ipv4 ipv6 lines list matching option optional record required set;
  inherit (config) networking;

  number = toString config.virtualisation.nodeNumber;
  cards = lib.listToAttrs (lib.imap1 (n: vlan: lib.nameValuePair "eth${toString n}" (toString vlan)) config.virtualisation.vlans);

  family = address: bits: {
    addresses = list (record {
      address = required address "The address.";
      prefixLength = required (types.ints.between 0 bits) "The length of its network's prefix.";
    }) "They are added to the one that a card has by default; `lib.mkForce` replaces that.";
    routes = list (record {
      address = required address "The network.";
      prefixLength = required (types.ints.between 0 bits) "The length of its prefix.";
      via = optional address "The router.";
    }) "Routes through this interface.";
  };
  interface = record {
    ipv4 = family ipv4 32;
    ipv6 = family ipv6 128;
    macAddress = optional (matching "a MAC address" "([[:xdigit:]]{2}:){5}[[:xdigit:]]{2}") "By default, a card has 52:54:00:12:VLAN:NODE.";
    mtu = optional (types.ints.between 68 65535) "The size of its largest packet.";
    useDHCP = option (types.enum [ false null ]) false "To get an address so, run a client as a job.";
  };
  gateway = address: types.coercedTo address (address: { inherit address; }) (record {
    address = required address "The router.";
    interface = optional interfaceName "The interface that leads to it.";
    metric = optional types.ints.u32 "Of several routes, the lowest counts.";
  });

  primary = kind: toString (lib.take 1 (map (it: it.address) (networking.interfaces.eth1.${kind}.addresses or [ ])));

  hostLines =
    nodeName: node:
    let
      inherit (node.networking) domain hostName;
      names = toString (lib.unique (lib.optional (domain != null) "${hostName}.${domain}" ++ [ hostName nodeName ]));
      addresses = lib.filter (address: address != "") [
        node.networking.primaryIPAddress
        node.networking.primaryIPv6Address
      ];
    in
    map (address: "${address} ${names}") (if addresses == [ ] && nodeName == name then [ "127.0.1.1" ] else addresses);

  present = [ "lo" ] ++ lib.attrNames cards ++ lib.attrNames networking.vlans;
  exists = option: what: it: {
    inherit (option) where;
    assertion = lib.elem it present;
    message = "${what} names '${it}', and the machine has only ${toString present}\nhint: virtualisation.vlans gives it eth1, eth2 and so on";
  };
in
{
  options.networking = {
    hostName = derived "The node's name" (
      option (matching "a host name" "[[:alnum:]_][[:alnum:]_.-]{0,62}") name "The machine's name for itself."
    );
    domain = optional types.str "With it, the machines also know this one by its full name.";
    primaryIPAddress = derived "The first of `eth1`" (option types.str (primary "ipv4") "What the machine's name stands for.");
    primaryIPv6Address = derived "The first of `eth1`" (option types.str (primary "ipv6") "Likewise for IPv6.");
    hosts = set (types.listOf types.str) "Further names, by their address.";
    extraHosts = lines "Further lines for `/etc/hosts`.";
    nameservers = list types.str "For `/etc/resolv.conf`.";
    search = list types.str "Likewise.";
    interfaces = set interface "Settings for `eth1`, `eth2` and so on, for `lo`, and for those of `networking.vlans`.";
    vlans = set (record {
      id = required (types.ints.between 1 4094) "The tag.";
      interface = required interfaceName "The one that carries it.";
    }) "Interfaces for 802.1Q frames, by their names.";
    defaultGateway = optional (gateway ipv4) "The router for all other IPv4 networks.";
    defaultGateway6 = optional (gateway ipv6) "Likewise for IPv6.";
    useDHCP = option (types.enum [ false ]) false "To get an address so, run a client as a job.";
  };

  config = {
    networking.interfaces = lib.mapAttrs (_: vlan: {
      ipv4.addresses = [ { address = "192.168.${vlan}.${number}"; prefixLength = 24; } ];
      ipv6.addresses = [ { address = "2001:db8:${vlan}::${number}"; prefixLength = 64; } ];
    }) cards // lib.mapAttrs (_: _: { }) networking.vlans;

    assertions =
      map (exists options.networking.interfaces "networking.interfaces") (lib.attrNames networking.interfaces)
      ++ lib.mapAttrsToList (name: it: exists options.networking.vlans "networking.vlans.${name}" it.interface) networking.vlans;

    environment.etc = {
      hostname.text = lib.mkDefault "${networking.hostName}\n";
      hosts.text = lib.mkDefault (
        lib.concatLines (
          [ "127.0.0.1 localhost" "::1 localhost" ]
          ++ lib.concatLists (lib.mapAttrsToList hostLines nodes)
          ++ lib.mapAttrsToList (address: names: "${address} ${toString names}") networking.hosts
          ++ [ networking.extraHosts ]
        )
      );
      "resolv.conf" = lib.mkIf (networking.nameservers ++ networking.search != [ ]) {
        text = lib.concatLines (
          map (server: "nameserver ${server}") networking.nameservers
          ++ lib.optional (networking.search != [ ]) "search ${toString networking.search}"
        );
      };
    };
  };
}
