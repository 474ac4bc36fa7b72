# Debian's NFS server.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) flag lines needsSystemd option set setting text;
  cfg = config.services.nfs.server;

  folderOf = line: lib.take 1 (lib.remove null (lib.drop 1 (builtins.match "[ \t]*(\"(/[^\"]*)\"|(/[^ \t]*)).*" line)));
  isExport = line: builtins.match "[ \t]*\"?/.*" line != null;
  folders = lib.concatMap folderOf (lib.filter isExport (lib.splitString "\n" cfg.exports));
  isMounted = folder: lib.any (at: lib.hasPrefix "${at}/" "${folder}/") (lib.attrNames (config.fileSystems // config.virtualisation.fileSystems));

  section = title: all: lib.concatLines ([ "[${title}]" ] ++ lib.mapAttrsToList (key: value: "${key} = ${text "y" "n" value}") all);
in
{
  options.services.nfs = {
    server = {
      enable = flag false "Whether to run it, as the unit `nfs-server`.";
      exports = lines "Lines for exports(5). Their folders become `virtualisation.plainFolders`.";
      createMountPoints = flag true "Whether to create those folders within a file system of your own, too.";
      nproc = option types.ints.positive 8 "The number of its threads.";
    };
    settings = set (types.attrsOf setting) "For nfs.conf(5), by section, such as `nfsd.grace-time = 10`.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.nfs.server" options.services.nfs.server.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.nfs-kernel-server ];
      services.nfs.settings.nfsd.threads = lib.mkDefault cfg.nproc;
      virtualisation.plainFolders = lib.filter (folder: !isMounted folder) folders;
      environment.etc.exports.text = "${cfg.exports}\n";
      environment.etc."nfs.conf.d/store.conf".text = lib.concatStrings (lib.mapAttrsToList section config.services.nfs.settings);
      systemd.tmpfiles.rules = lib.mkIf cfg.createMountPoints (map (folder: "d \"${folder}\" - - -") (lib.filter isMounted folders));
    })
  ];
}
