# Converts a machine's networking options to the interfaces and routes that `store` sets up in the
# machine. They are part of the machine's JSON description; see manifest.nix.
{ lib, config }:
let
  inherit (config) networking virtualisation;

  addressAndPrefix = { address, prefixLength, ... }: [
    address
    prefixLength
  ];
  # Nix has no hexadecimal literals, but TOML has.
  parseMac = mac: map (digits: (builtins.fromTOML "n = 0x${digits}").n) (lib.splitString ":" mac);

  # `device` is `{ card = INDEX; }` for an Ethernet card, `{ tagged = …; }` for an 802.1Q interface, or
  # "present" for an interface that the kernel has already created.
  interface =
    name: device: defaultMac:
    let
      settings = networking.interfaces.${name};
    in
    {
      inherit name device;
      inherit (settings) mtu;
      mac = if settings.macAddress == null then defaultMac else parseMac settings.macAddress;
      addresses = map addressAndPrefix (settings.ipv4.addresses ++ settings.ipv6.addresses);
    };
  # The default MAC address is 52:54:00:12:VLAN:NODE, as in NixOS tests. The bytes below are in
  # decimal. Here `vlan` is the number of one of the test's virtual networks, not an 802.1Q tag.
  ethernetInterface =
    index: vlan:
    interface "eth${toString (index + 1)}" { card = index; } [
      82
      84
      0
      18
      vlan
      virtualisation.nodeNumber
    ];
  taggedInterface =
    name: vlan:
    interface name {
      tagged = {
        parent = vlan.interface;
        inherit (vlan) id;
      };
    } null;
  # A tagged interface can only be created after its parent, which may itself be a tagged interface.
  outerVlans = lib.filterAttrs (_: vlan: !networking.vlans ? ${vlan.interface}) networking.vlans;
  nestedVlans = removeAttrs networking.vlans (lib.attrNames outerVlans);

  routesOf =
    interface: settings:
    map (route: {
      to = addressAndPrefix route;
      inherit (route) via;
      inherit interface;
    }) (settings.ipv4.routes ++ settings.ipv6.routes);
  defaultRoute =
    anyAddress: gateway:
    lib.optional (gateway != null) {
      to = [
        anyAddress
        0
      ];
      via = gateway.address;
      inherit (gateway) interface metric;
    };
in
{
  interfaces =
    lib.imap0 ethernetInterface virtualisation.vlans
    ++ lib.mapAttrsToList taggedInterface outerVlans
    ++ lib.mapAttrsToList taggedInterface nestedVlans
    ++ lib.optional (networking.interfaces ? lo) (interface "lo" "present" null);
  routes =
    lib.concatLists (lib.mapAttrsToList routesOf networking.interfaces)
    ++ defaultRoute "0.0.0.0" networking.defaultGateway
    ++ defaultRoute "::" networking.defaultGateway6;
}
