# `services.nfs`, which configures Debian's NFS server with the options that NixOS has for it.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../../modules/option-helpers.nix)
    attrsOption
    boolOption
    formatSetting
    linesOption
    needsSystemd
    option
    setting
    ;
  cfg = config.services.nfs.server;

  # A line of exports(5) starts with the exported directory, which may be in double quotes.
  isExport = line: builtins.match "[ \t]*\"?/.*" line != null;
  directoryOf =
    line: lib.take 1 (lib.remove null (lib.drop 1 (builtins.match "[ \t]*(\"(/[^\"]*)\"|(/[^ \t]*)).*" line)));
  exportedDirectories = lib.concatMap directoryOf (lib.filter isExport (lib.splitString "\n" cfg.exports));
  mountPoints = lib.attrNames (config.fileSystems // config.virtualisation.fileSystems);
  isOnOwnFileSystem =
    directory: lib.any (mountPoint: lib.hasPrefix "${mountPoint}/" "${directory}/") mountPoints;

  section =
    title: settings:
    lib.concatLines (
      [ "[${title}]" ] ++ lib.mapAttrsToList (key: value: "${key} = ${formatSetting "y" "n" value}") settings
    );
in
{
  options.services.nfs = {
    server = {
      enable = boolOption false "Whether to run the NFS server, as the unit `nfs-server`.";
      exports = linesOption "The directories that the NFS server exports, as lines for exports(5). NFS cannot export the machine's root file system, so each directory is added to `virtualisation.plainFolders` unless it lies on a file system from `fileSystems`.";
      createMountPoints = boolOption true "Whether to create the exported directories that lie on a file system in `fileSystems`. All other exported directories are always created.";
      nproc = option types.ints.positive 8 "The number of the NFS server's threads.";
    };
    settings = attrsOption (types.attrsOf setting) "Settings for nfs.conf(5), by section, such as `nfsd.grace-time = 10`.";
  };

  config = lib.mkMerge [
    {
      assertions = [ (needsSystemd config "services.nfs.server" options.services.nfs.server.enable cfg.enable) ];
    }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.nfs-kernel-server ];
      services.nfs.settings.nfsd.threads = lib.mkDefault cfg.nproc;
      # The machine's root is an overlay, which NFS cannot export.
      virtualisation.plainFolders = lib.filter (directory: !isOnOwnFileSystem directory) exportedDirectories;
      environment.etc.exports.text = "${cfg.exports}\n";
      environment.etc."nfs.conf.d/store.conf".text = lib.concatStrings (
        lib.mapAttrsToList section config.services.nfs.settings
      );
      systemd.tmpfiles.rules = lib.mkIf cfg.createMountPoints (
        map (directory: "d \"${directory}\" - - -") (lib.filter isOnOwnFileSystem exportedDirectories)
      );
    })
  ];
}
