# Programs, files and variables.
{ config, lib, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) flag list matching option optional record set stringOrPath;

  owner = types.coercedTo types.ints.u32 toString types.str;
  file = record {
    enable = flag true "Whether to create it.";
    text = optional types.lines "Its contents.";
    source = optional types.path "A file or folder to use instead of `text`.";
    mode = option (matching "an octal mode in quotes, or \"symlink\"" "symlink|[0-7]{3,4}") "symlink" "An octal mode makes a copy of a `source`. A `text` has 0644 by default.";
    user = option owner "root" "The owner of a text or a copy.";
    group = option owner "root" "Its group.";
  };
  variable = types.coercedTo (types.listOf stringOrPath) (lib.concatMapStringsSep ":" (it: "${it}")) (
    types.coercedTo types.int toString stringOrPath
  );
  own = removeAttrs config.environment.variables [ "PATH" "HOME" "USER" ];
in
{
  options = {
    environment = {
      systemPackages = list types.package "Packages to install. The programs and units of your own are linked into `/usr/local`.";
      etc = set file "Files in `/etc`, by their path from there.";
      variables = set variable "The environment of jobs, of the script's commands, and of login shells.";
    };
    time.timeZone = optional (matching "a zone such as \"Europe/Paris\"" "[[:alnum:]_+/-]+") "Without one, it is UTC.";
  };

  config.environment = {
    variables = lib.mapAttrs (_: lib.mkDefault) {
      PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
      HOME = "/root";
      USER = "root";
      LANG = "C.UTF-8";
    };
    etc."profile.d/store.sh".text = lib.concatLines (
      lib.mapAttrsToList (name: value: "export ${lib.escapeShellArg "${name}=${value}"}") own
    );
    etc.localtime = lib.mkIf (config.time.timeZone != null) { source = "${pkgs.tzdata}/share/zoneinfo/${config.time.timeZone}"; };
  };
}
