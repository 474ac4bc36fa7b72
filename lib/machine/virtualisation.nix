# Options for a machine's virtual hardware, and for whether it is a QEMU VM (a guest) or a container.
{
  config,
  lib,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    listOption
    nullableOption
    option
    requiredOption
    submoduleOf
    withDefaultText
    ;

  inherit (config.virtualisation) emptyDiskImages vlans;

  # NixOS accepts both `512` and `{ size = 512; }` for a disk.
  setWithSize = types.addCheck types.attrs (disk: disk ? size) // {
    description = "a set with a size";
  };
  emptyDisk = types.coercedTo setWithSize (disk: disk.size) (types.ints.between 1 4194304);

  portForward = submoduleOf {
    from =
      option (types.enum [ "host" ]) "host"
        "The side that opens the forwarded connections. The only value is `\"host\"`, because a machine cannot connect to the host.";
    proto = option (types.enum [ "tcp" ]) "tcp" "The protocol to forward. Only TCP is supported.";
    host.address = option (types.enum [
      ""
      "127.0.0.1"
      "localhost"
    ]) "" "The address on which the host listens. Every allowed value means the loopback address.";
    host.port = requiredOption types.port "The port on which the host listens. If the port is 0 or already in use, `store` chooses a free port and prints it.";
    guest.address =
      option types.str ""
        "The address on the machine to connect to. By default, the loopback address is tried first, and then each of the machine's other addresses.";
    guest.port = requiredOption types.port "The port on the machine to connect to.";
  };
in
{
  options.virtualisation = {
    # The builtin `__backend default` returns the value of the flag `--backend`, or else `default`.
    backend = withDefaultText "The value of `--backend`, or else `\"qemu\"`" (
      option
        (types.enum [
          "qemu"
          "container"
        ])
        (__backend "qemu")
        "Whether the machine is a QEMU guest with its own kernel, or a [container](../guides/containers.md)."
    );
    memorySize =
      option (types.ints.between 128 1048576) 1024
        "The RAM of a QEMU guest, in MiB. The host allocates only the memory that the guest uses.";
    diskSize =
      option (types.ints.between 16 4194304) 4096
        "The space for the files that the machine writes, in MiB. The host allocates only the space that is used.";
    emptyDiskImages = listOption emptyDisk "The sizes of additional empty disks, in MiB, each written as `512` or `{ size = 512; }`. The disks appear as `/dev/vdb`, `/dev/vdc` and so on.";
    cores = option (types.ints.between 1 128) 1 "The number of virtual processors.";
    graphics = nullableOption types.bool "Whether a QEMU guest has a screen, a keyboard and a pointer. By default, the guest has them if the test script calls a method that needs them, such as `screenshot`.";
    vlans = option (types.listOf (types.ints.between 1 255)) [
      1
    ] "The numbers of the virtual networks to which `eth1`, `eth2` and so on are connected.";
    nodeNumber = withDefaultText "The position of the machine's name among the sorted names in `nodes`, from 1" (
      requiredOption (types.ints.between 1 254) "The number of the machine, which is the last part of its default IP and MAC addresses."
    );
    forwardPorts = listOption portForward "Ports on the host's loopback interface to forward to the machine.";
  };

  config.assertions = [
    {
      # An option's `where` is the "FILE:LINE" at which it was set, for the error message.
      inherit (options.virtualisation.${if emptyDiskImages == [ ] then "vlans" else "emptyDiskImages"}) where;
      assertion = lib.length vlans + lib.length emptyDiskImages <= 20;
      message = "virtualisation.vlans and virtualisation.emptyDiskImages may have at most 20 entries together";
    }
  ];
}
