# What a container cannot have, since its kernel is the host's.
{ config, lib, options, ... }:
let
  inherit (import ./common.nix) needsGuest;
  inherit (config) boot services virtualisation;

  refuse = name: lack: needsGuest (lib.attrByPath (lib.splitString "." name) null options).where name lack;

  # The settings of which each namespace has its own.
  isOwn =
    key:
    builtins.match "net\\.core\\.(somaxconn|txrehash|xfrm_.*)|net\\.(bridge|ipv4|ipv6|mptcp|unix)\\..*|kernel\\.(domainname|hostname|msg.*|sem|shm.*)|fs\\.mqueue\\..*" (
      lib.replaceStrings [ "/" ] [ "." ] key
    ) != null;
  shared = lib.filter (key: boot.kernel.sysctl.${key} != null && !isOwn key) (lib.attrNames boot.kernel.sysctl);

  needsDevice = it: !lib.elem it.fsType [ "tmpfs" "ramfs" ] && !lib.any (word: lib.elem word it.options) [ "bind" "rbind" ];
  mounts = name: all: lib.mapAttrsToList (at: _: refuse name "no disks and no NFS, only tmpfs and bind mounts") (lib.filterAttrs (_: needsDevice) all);
in
{
  config = lib.mkIf (virtualisation.backend == "container") {
    assertions =
      lib.optional services.nfs.server.enable (refuse "services.nfs.server.enable" "no kernel of its own")
      ++ lib.optional services.xserver.enable (refuse "services.xserver.enable" "no screen")
      ++ lib.optional (virtualisation.graphics == true) (refuse "virtualisation.graphics" "no screen")
      ++ lib.optional (virtualisation.emptyDiskImages != [ ]) (refuse "virtualisation.emptyDiskImages" "no disks")
      ++ mounts "virtualisation.fileSystems" virtualisation.fileSystems
      ++ mounts "fileSystems" config.fileSystems
      ++ lib.optional (options.boot.kernelPackages.where != null) (refuse "boot.kernelPackages" "no kernel of its own")
      ++ map (name: refuse "boot.${name}" "no kernel of its own") (
        lib.filter (name: boot.${name} != [ ] && boot.${name} != "") [ "kernelParams" "kernelModules" "extraModulePackages" "extraModprobeConfig" ]
      )
      ++ map (key: needsGuest null "boot.kernel.sysctl.\"${key}\"" "no such setting of its own") shared;
  };
}
