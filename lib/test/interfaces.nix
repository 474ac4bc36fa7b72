# The interfaces and routes of a machine's manifest.
{ lib, config }:
let
  inherit (config) networking virtualisation;

  network = it: [ it.address it.prefixLength ];
  octets = mac: map (digits: (builtins.fromTOML "n = 0x${digits}").n) (lib.splitString ":" mac);

  interface =
    name: device: mac:
    let
      it = networking.interfaces.${name};
    in
    {
      inherit name device;
      inherit (it) mtu;
      mac = if it.macAddress == null then mac else octets it.macAddress;
      addresses = map network (it.ipv4.addresses ++ it.ipv6.addresses);
    };
  card = n: vlan: interface "eth${toString (n + 1)}" { card = n; } [ 82 84 0 18 vlan virtualisation.nodeNumber ];
  tagged = name: it: interface name { tagged = { parent = it.interface; inherit (it) id; }; } null;
  # One that lies on another of these comes after those that lie on a card.
  onCards = lib.filterAttrs (_: it: !networking.vlans ? ${it.interface}) networking.vlans;

  routesOf = interface: it: map (route: { to = network route; inherit (route) via; inherit interface; }) (it.ipv4.routes ++ it.ipv6.routes);
  default = all: it: lib.optional (it != null) { to = [ all 0 ]; via = it.address; inherit (it) interface metric; };
in
{
  interfaces =
    lib.imap0 card virtualisation.vlans
    ++ lib.concatMap (lib.mapAttrsToList tagged) [ onCards (removeAttrs networking.vlans (lib.attrNames onCards)) ]
    ++ lib.optional (networking.interfaces ? lo) (interface "lo" "present" null);
  routes =
    lib.concatLists (lib.mapAttrsToList routesOf networking.interfaces)
    ++ default "0.0.0.0" networking.defaultGateway
    ++ default "::" networking.defaultGateway6;
}
