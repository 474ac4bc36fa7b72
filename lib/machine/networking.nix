# Options for a machine's host name, addresses and routes. The defaults are those of NixOS tests.
{
  config,
  lib,
  # `nodes` has the configuration of each machine of the test, and `name` is this machine's name in it.
  name,
  nodes,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    interfaceName
    ipv4
    ipv6
    linesOption
    listOption
    nullableOption
    option
    requiredOption
    stringMatching
    submoduleOf
    withDefaultText
    ;
  inherit (config) networking;

  nodeNumber = toString config.virtualisation.nodeNumber;
  # Maps eth1, eth2 and so on to the number of the virtual network that each is connected to.
  vlanByInterface = lib.listToAttrs (
    lib.imap1 (index: vlan: lib.nameValuePair "eth${toString index}" (toString vlan)) config.virtualisation.vlans
  );

  familyOptions = family: address: bits: {
    addresses =
      listOption
        (submoduleOf {
          address = requiredOption address "An ${family} address of the interface.";
          prefixLength = requiredOption (types.ints.between 0 bits) "The length of the network prefix of the address, in bits.";
        })
        "${family} addresses of the interface. They are added to the interface's default address, unless you set them with `lib.mkForce`.";
    routes = listOption (submoduleOf {
      address = requiredOption address "The address of the network that the route leads to.";
      prefixLength = requiredOption (types.ints.between 0 bits) "The prefix length of the network that the route leads to, in bits.";
      via = nullableOption address "The address of the route's next router.";
    }) "${family} routes through the interface.";
  };
  dhcpDescription = "DHCP cannot be enabled with this option. To get an address by DHCP, run a DHCP client as one of the machine's `jobs`.";
  interface = submoduleOf {
    ipv4 = familyOptions "IPv4" ipv4 32;
    ipv6 = familyOptions "IPv6" ipv6 128;
    macAddress = nullableOption (stringMatching "a MAC address" "([[:xdigit:]]{2}:){5}[[:xdigit:]]{2}") "The MAC address of the interface. For `eth1`, `eth2` and so on, the default is 52:54:00:12:VLAN:NODE, where VLAN is the interface's entry in `virtualisation.vlans` and NODE is `virtualisation.nodeNumber`, both in hexadecimal.";
    mtu = nullableOption (types.ints.between 68 65535) "The size of the largest packet that the interface sends, in bytes.";
    useDHCP = option (types.enum [
      false
      null
    ]) false dhcpDescription;
  };
  gateway =
    address:
    types.coercedTo address (address: { inherit address; }) (submoduleOf {
      address = requiredOption address "The address of the default gateway.";
      interface = nullableOption interfaceName "The interface through which the default gateway is reached.";
      metric = nullableOption types.ints.u32 "The metric of the default route. Of several routes, the one with the lowest metric is used.";
    });

  # Returns the first address of eth1 in the family "ipv4" or "ipv6", or "" if there is none.
  primaryAddress =
    family:
    toString (lib.take 1 (map (entry: entry.address) (networking.interfaces.eth1.${family}.addresses or [ ])));

  # Returns the lines of /etc/hosts for one machine of the test. `nodeName` is its name in `nodes`,
  # and `node` is its configuration.
  hostLines =
    nodeName: node:
    let
      inherit (node.networking) domain hostName;
      names = toString (
        lib.unique (
          lib.optional (domain != null) "${hostName}.${domain}"
          ++ [
            hostName
            nodeName
          ]
        )
      );
      addresses = lib.filter (address: address != "") [
        node.networking.primaryIPAddress
        node.networking.primaryIPv6Address
      ];
    in
    if node.networking.aliasesByVlan != null && node.virtualisation.vlans != [ ] then
      serviceHostLines names node
    else
      map (address: "${address} ${names}") (
        if addresses == [ ] && nodeName == name then [ "127.0.1.1" ] else addresses
      );

  # As in Docker, a Compose service is known only on the networks that it shares with this machine, and by its IPv4
  # address on each. `names` are the names that the service has on all its networks.
  serviceHostLines =
    names: node:
    let
      line =
        index: vlan:
        let
          inherit (lib.head node.networking.interfaces."eth${toString index}".ipv4.addresses) address;
          aliases = node.networking.aliasesByVlan.${toString vlan} or [ ];
        in
        lib.optional (lib.elem vlan config.virtualisation.vlans) (toString ([ address names ] ++ aliases));
    in
    lib.concatLists (lib.imap1 line node.virtualisation.vlans);

  existingInterfaces = [ "lo" ] ++ lib.attrNames vlanByInterface ++ lib.attrNames networking.vlans;
  # An assertion's `where` is the "FILE:LINE" at which the user set the option.
  assertInterfaceExists = evaluatedOption: optionName: interface: {
    inherit (evaluatedOption) where;
    assertion = lib.elem interface existingInterfaces;
    message = "${optionName} names '${interface}', and the machine has only ${toString existingInterfaces}\nhint: each entry of virtualisation.vlans adds an interface: eth1, eth2 and so on";
  };
in
{
  options.networking = {
    hostName = withDefaultText "The machine's name in `nodes`" (
      option (stringMatching "a host name" "[[:alnum:]_][[:alnum:]_.-]{0,62}") name "The host name of the machine."
    );
    domain = nullableOption types.str "The DNS domain of the machine. If it is set, all machines can also resolve `HOSTNAME.DOMAIN`.";
    primaryIPAddress = withDefaultText "The first IPv4 address of `eth1`" (
      option types.str (primaryAddress "ipv4")
        "The IPv4 address to which the machine's name resolves on all machines."
    );
    primaryIPv6Address = withDefaultText "The first IPv6 address of `eth1`" (
      option types.str (primaryAddress "ipv6")
        "The IPv6 address to which the machine's name resolves on all machines."
    );
    hosts = attrsOption (types.listOf types.str) "Additional entries for `/etc/hosts`, as a list of host names for each address.";
    aliasesByVlan =
      nullableOption (types.attrsOf (types.listOf types.str)) "For a Compose service, its further names on each virtual network."
      // {
        internal = true;
      };
    extraHosts = linesOption "Additional lines for `/etc/hosts`.";
    nameservers = listOption types.str "The addresses of the DNS servers to put in `/etc/resolv.conf`.";
    search = listOption types.str "The search domains to put in `/etc/resolv.conf`.";
    interfaces = attrsOption interface "Settings for each network interface: `eth1`, `eth2` and so on, `lo`, and the interfaces in `networking.vlans`.";
    vlans = attrsOption (submoduleOf {
      id = requiredOption (types.ints.between 1 4094) "The 802.1Q tag of the VLAN.";
      interface = requiredOption interfaceName "The parent interface, which carries the tagged frames.";
    }) "802.1Q VLAN interfaces to create, by name.";
    defaultGateway = nullableOption (gateway ipv4) "The default gateway for IPv4.";
    defaultGateway6 = nullableOption (gateway ipv6) "The default gateway for IPv6.";
    useDHCP = option (types.enum [ false ]) false dhcpDescription;
  };

  config = {
    networking.interfaces =
      lib.mapAttrs (_: vlan: {
        ipv4.addresses = [
          {
            address = "192.168.${vlan}.${nodeNumber}";
            prefixLength = 24;
          }
        ];
        ipv6.addresses = [
          {
            address = "2001:db8:${vlan}::${nodeNumber}";
            prefixLength = 64;
          }
        ];
      }) vlanByInterface
      // lib.mapAttrs (_: _: { }) networking.vlans;

    assertions =
      map (assertInterfaceExists options.networking.interfaces "networking.interfaces") (
        lib.attrNames networking.interfaces
      )
      ++ lib.mapAttrsToList (
        name: vlan: assertInterfaceExists options.networking.vlans "networking.vlans.${name}" vlan.interface
      ) networking.vlans;

    environment.etc = {
      hostname.text = lib.mkDefault "${networking.hostName}\n";
      hosts.text = lib.mkDefault (
        lib.concatLines (
          [
            "127.0.0.1 localhost"
            "::1 localhost"
          ]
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
