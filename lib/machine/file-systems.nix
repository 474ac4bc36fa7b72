# Options for the file systems that a machine formats and mounts at boot.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
    option
    submoduleOf
    ;

  fileSystem = submoduleOf {
    device = nullableOption types.str "The device or remote share to mount, such as `/dev/vdb` or `server:/export`.";
    label = nullableOption types.str "The label of the file system to mount, as an alternative to `device`.";
    fsType =
      option types.str "auto"
        "The type of the file system. For ext4, XFS, Btrfs, FAT and NFS, the matching tools are installed.";
    options = listOption types.str "Mount options, as for mount(8).";
    autoFormat = boolOption false "Whether to create the file system at the first boot, if the device has none.";
  };
  toolsByType = {
    ext2 = "e2fsprogs";
    ext3 = "e2fsprogs";
    ext4 = "e2fsprogs";
    xfs = "xfsprogs";
    btrfs = "btrfs-progs";
    vfat = "dosfstools";
    nfs = "nfs-common";
    nfs4 = "nfs-common";
  };

  # The mounts are sorted by path, so a directory is mounted before the directories inside it.
  mounts = lib.mapAttrsToList (
    mountPoint: mount:
    mount
    // rec {
      inherit mountPoint;
      fsType = if mount.autoFormat && mount.fsType == "auto" then "ext4" else mount.fsType;
      device =
        if mount.device != null then
          mount.device
        else if mount.label != null then
          "LABEL=${mount.label}"
        else
          fsType;
    }
  ) (config.fileSystems // config.virtualisation.fileSystems);

  escapeFstabField = lib.replaceStrings [ " " "\t" "\\" ] [ "\\040" "\\011" "\\134" ];
  fstabLine =
    mount:
    let
      fields = [
        mount.device
        mount.mountPoint
        mount.fsType
        (lib.concatStringsSep "," ([ "defaults" ] ++ mount.options))
      ];
    in
    "${toString (map escapeFstabField fields)} 0 0";
  formatCommand =
    mount:
    let
      labelFlags = lib.optionals (mount.label != null) [
        (if mount.fsType == "vfat" then "-n" else "-L")
        mount.label
      ];
    in
    "blkid -p ${lib.escapeShellArg mount.device} || ${
      lib.escapeShellArgs ([ "mkfs.${mount.fsType}" ] ++ labelFlags ++ [ mount.device ])
    }";
  formatCommands = map formatCommand (lib.filter (mount: mount.autoFormat) mounts);

  # The machine's root file system is an overlay. The agent (the program that `store` runs in each
  # machine to set it up) also mounts a directory of the underlying ext4 disk at /run/store/plain.
  # These commands copy a directory there at the first boot, and bind-mount the copy over the
  # original.
  moveToDisk = directory: ''
    at=${lib.escapeShellArg directory} own=/run/store/plain/${builtins.hashString "md5" directory}
    mkdir -p "$at"
    [ -d "$own" ] || cp -aT "$at" "$own"
    mount --bind "$own" "$at"
  '';
  plainFolders = lib.sort builtins.lessThan (lib.unique config.virtualisation.plainFolders);
in
{
  options = {
    virtualisation.fileSystems = attrsOption fileSystem "File systems to mount, by mount point.";
    virtualisation.plainFolders = listOption types.str "Directories to keep on a plain ext4 file system, instead of on the machine's root file system, which is an overlayfs. List a directory here to export it over NFS, or to use it as the upper layer of another overlayfs.";
    fileSystems = attrsOption fileSystem "Another name for `virtualisation.fileSystems`." // {
      visible = "shallow";
    };
  };

  config = {
    environment.systemPackages = lib.mkIf (config.image == null) (
      lib.optional (mounts != [ ] || plainFolders != [ ]) pkgs.mount
      ++ lib.concatMap (
        mount: lib.optional (toolsByType ? ${mount.fsType}) pkgs.${toolsByType.${mount.fsType}}
      ) mounts
    );
    environment.etc.fstab = lib.mkIf (mounts != [ ]) { text = lib.concatLines (map fstabLine mounts); };
    boot.scripts = {
      "virtualisation.fileSystems (autoFormat)" = lib.mkIf (formatCommands != [ ]) {
        text = lib.concatLines formatCommands;
        once = true;
      };
      "virtualisation.fileSystems (mount)" = lib.mkIf (mounts != [ ] && !config.systemd.enable) {
        text = "mkdir -p ${lib.escapeShellArgs (map (mount: mount.mountPoint) mounts)}; mount --all";
      };
      "virtualisation.plainFolders" = lib.mkIf (plainFolders != [ ]) {
        text = lib.concatMapStrings moveToDisk plainFolders;
      };
    };
  };
}
