# Rejects the options that cannot work on a container, because a container shares the host's kernel
# and has no virtual hardware.
{
  config,
  lib,
  options,
  ...
}:
let
  inherit (import ../modules/option-helpers.nix) needsGuest;
  inherit (config) boot services virtualisation;

  # Returns a failing assertion, which says that the option needs a guest (a QEMU VM). `limitation`
  # completes the sentence "a container has …". An option's `where` is the "FILE:LINE" at which it was
  # set, or null if it only has its default.
  refuse =
    optionName: limitation:
    needsGuest (lib.attrByPath (lib.splitString "." optionName) null options).where optionName limitation;

  # A container can set only the sysctls of which Linux keeps a separate copy for each namespace.
  isNamespaced =
    key:
    builtins.match
      "net\\.core\\.(somaxconn|txrehash|xfrm_.*)|net\\.(bridge|ipv4|ipv6|mptcp|unix)\\..*|kernel\\.(domainname|hostname|msg.*|sem|shm.*)|fs\\.mqueue\\..*"
      (lib.replaceStrings [ "/" ] [ "." ] key) != null;
  hostWideSysctls = lib.filter (key: boot.kernel.sysctl.${key} != null && !isNamespaced key) (
    lib.attrNames boot.kernel.sysctl
  );

  usedKernelOptions = lib.filter (name: boot.${name} != [ ] && boot.${name} != "") [
    "kernelParams"
    "kernelModules"
    "extraModulePackages"
    "extraModprobeConfig"
  ];

  needsDevice =
    mount:
    !lib.elem mount.fsType [
      "tmpfs"
      "ramfs"
    ]
    && !lib.any (flag: lib.elem flag mount.options) [
      "bind"
      "rbind"
    ];
  refuseDeviceMounts =
    optionName: mounts:
    lib.optional (lib.any needsDevice (lib.attrValues mounts)) (
      refuse optionName "no disks and no NFS, only tmpfs and bind mounts"
    );
in
{
  config = lib.mkIf (virtualisation.backend == "container") {
    assertions =
      lib.optional services.nfs.server.enable (refuse "services.nfs.server.enable" "no kernel of its own")
      ++ lib.optional services.xserver.enable (refuse "services.xserver.enable" "no screen")
      ++ lib.optional (virtualisation.graphics == true) (refuse "virtualisation.graphics" "no screen")
      ++ lib.optional (virtualisation.emptyDiskImages != [ ]) (refuse "virtualisation.emptyDiskImages" "no disks")
      ++ refuseDeviceMounts "virtualisation.fileSystems" virtualisation.fileSystems
      ++ refuseDeviceMounts "fileSystems" config.fileSystems
      ++ lib.optional (options.boot.kernelPackages.where != null) (
        refuse "boot.kernelPackages" "no kernel of its own"
      )
      ++ map (name: refuse "boot.${name}" "no kernel of its own") usedKernelOptions
      ++ map (key: needsGuest null "boot.kernel.sysctl.\"${key}\"" "no separate copy of this kernel setting") hostWideSysctls;
  };
}
