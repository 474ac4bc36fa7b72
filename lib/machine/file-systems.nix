# What a machine mounts.
{ config, lib, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) flag list option optional record set;

  fileSystem = record {
    device = optional types.str "Such as `/dev/vdb` or `server:/export`.";
    label = optional types.str "Names the device by its label instead.";
    fsType = option types.str "auto" "The programs for ext4, XFS, Btrfs, FAT and NFS come with it.";
    options = list types.str "As for mount(8).";
    autoFormat = flag false "Whether to make the file system, if the device has none.";
  };
  tools = { ext2 = "e2fsprogs"; ext3 = "e2fsprogs"; ext4 = "e2fsprogs"; xfs = "xfsprogs"; btrfs = "btrfs-progs"; vfat = "dosfstools"; nfs = "nfs-common"; nfs4 = "nfs-common"; };

  # In name order, a folder comes before those within it.
  mounts = lib.mapAttrsToList (
    at: it:
    it
    // rec {
      inherit at;
      fsType = if it.autoFormat && it.fsType == "auto" then "ext4" else it.fsType;
      device = if it.device != null then it.device else if it.label != null then "LABEL=${it.label}" else fsType;
    }
  ) (config.fileSystems // config.virtualisation.fileSystems);

  field = lib.replaceStrings [ " " "\t" "\\" ] [ "\\040" "\\011" "\\134" ];
  line = it: "${toString (map field [ it.device it.at it.fsType (lib.concatStringsSep "," ([ "defaults" ] ++ it.options)) ])} 0 0";
  format =
    it:
    let
      label = lib.optionals (it.label != null) [ (if it.fsType == "vfat" then "-n" else "-L") it.label ];
    in
    "blkid -p ${lib.escapeShellArg it.device} || ${lib.escapeShellArgs ([ "mkfs.${it.fsType}" ] ++ label ++ [ it.device ])}";
  formats = map format (lib.filter (it: it.autoFormat) mounts);

  # The agent has mounted a folder of the machine's disk at /run/store/plain.
  plain = folder: ''
    at=${lib.escapeShellArg folder} own=/run/store/plain/${builtins.hashString "md5" folder}
    mkdir -p "$at"
    [ -d "$own" ] || cp -aT "$at" "$own"
    mount --bind "$own" "$at"
  '';
  plainFolders = lib.sort builtins.lessThan (lib.unique config.virtualisation.plainFolders);
in
{
  options = {
    virtualisation.fileSystems = set fileSystem "What to mount, by where.";
    virtualisation.plainFolders = list types.str "Folders that lie on ext4 and not on the root's overlay, as an NFS export or another overlay needs.";
    fileSystems = set fileSystem "The same as `virtualisation.fileSystems`." // { visible = "shallow"; };
  };

  config = {
    environment.systemPackages =
      lib.optional (mounts != [ ] || plainFolders != [ ]) pkgs.mount
      ++ lib.concatMap (it: lib.optional (tools ? ${it.fsType}) pkgs.${tools.${it.fsType}}) mounts;
    environment.etc.fstab = lib.mkIf (mounts != [ ]) { text = lib.concatLines (map line mounts); };
    boot.scripts = {
      "virtualisation.fileSystems (autoFormat)" = lib.mkIf (formats != [ ]) { text = lib.concatLines formats; once = true; };
      "virtualisation.fileSystems (mount)" = lib.mkIf (mounts != [ ] && !config.systemd.enable) {
        text = "mkdir -p ${lib.escapeShellArgs (map (it: it.at) mounts)}; mount --all";
      };
      "virtualisation.plainFolders" = lib.mkIf (plainFolders != [ ]) { text = lib.concatMapStrings plain plainFolders; };
    };
  };
}
