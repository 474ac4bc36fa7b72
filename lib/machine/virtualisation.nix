# The virtual hardware.
{ config, lib, options, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) derived list option optional record required;

  inherit (config.virtualisation) emptyDiskImages vlans;

  size = types.ints.between 1 4194304;
  forward = record {
    from = option (types.enum [ "host" ]) "host" "A guest cannot reach the host.";
    proto = option (types.enum [ "tcp" ]) "tcp" "The protocol.";
    host.address = option (types.enum [ "" "127.0.0.1" "localhost" ]) "" "Only loopback listens.";
    host.port = required types.port "If it is 0 or taken, a free one is used, and shown.";
    guest.address = option types.str "" "Without one, loopback is tried, and then each of the machine's own.";
    guest.port = required types.port "Where it leads.";
  };
in
{
  options.virtualisation = {
    backend = derived "That of `--backend`, or else `\"qemu\"`" (
      option (types.enum [ "qemu" "container" ]) (__backend "qemu") "Whether it is a guest with a kernel of its own, or a [container](containers.md)."
    );
    memorySize = option (types.ints.between 128 1048576) 1024 "RAM in MiB. Only what the guest touches costs memory on the host.";
    diskSize = option (types.ints.between 16 4194304) 4096 "Room for what the machine writes, in MiB. The disk is sparse.";
    emptyDiskImages = list (types.coercedTo (types.addCheck types.attrs (it: it ? size) // { description = "a set with a size"; }) (it: it.size) size) "Further disks, each by its MiB: `/dev/vdb`, `/dev/vdc` and so on.";
    cores = option (types.ints.between 1 128) 1 "The number of processors.";
    graphics = optional types.bool "Whether it has a screen, a keyboard and a pointer. By default it has if the script uses them.";
    vlans = option (types.listOf (types.ints.between 1 255)) [ 1 ] "The networks that `eth1`, `eth2` and so on are plugged into.";
    nodeNumber = derived "From 1, in name order" (required (types.ints.between 1 254) "The last part of the machine's addresses.");
    forwardPorts = list forward "Ports of the host's loopback interface that lead into the machine.";
  };

  config.assertions = [
    {
      inherit (options.virtualisation.${if emptyDiskImages == [ ] then "vlans" else "emptyDiskImages"}) where;
      assertion = lib.length vlans + lib.length emptyDiskImages <= 20;
      message = "a machine has room for 20 of virtualisation.vlans and virtualisation.emptyDiskImages together";
    }
  ];
}
