# The virtual hardware, the kernel and the init.
{ lib, ... }:
let
  inherit (lib) mkOption types;
in
{
  options = {
    virtualisation = {
      memorySize = mkOption {
        type = types.ints.between 128 1048576;
        default = 1024;
        description = "RAM in MiB. Only what the guest touches costs memory on the host.";
      };
      diskSize = mkOption {
        type = types.ints.between 16 4194304;
        default = 4096;
        description = "Room for what the machine writes, in MiB. The disk is sparse.";
      };
      cores = mkOption {
        type = types.ints.between 1 128;
        default = 1;
        description = "The number of processors.";
      };
      vlans = mkOption {
        type = types.listOf (types.ints.between 1 255);
        default = [ 1 ];
        description = "The networks that eth1, eth2 and so on are plugged into.";
      };
      nodeNumber = mkOption {
        type = types.ints.between 1 254;
        description = "The last part of the machine's addresses. Nodes are numbered in name order.";
      };
    };
    boot.kernelParams = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "Further words for the kernel's command line.";
    };
    systemd.enable = mkOption {
      type = types.bool;
      default = true;
      description = "Whether systemd is the init. Only false is supported: the agent is the init.";
    };
  };
}
