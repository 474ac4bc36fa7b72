# Programs, files and variables.
{ lib, ... }:
let
  inherit (lib) mkOption types;

  file.options = {
    text = mkOption {
      type = types.nullOr types.lines;
      default = null;
      description = "The contents of the file.";
    };
    source = mkOption {
      type = types.nullOr types.path;
      default = null;
      description = "A file or folder to use instead of `text`.";
    };
    mode = mkOption {
      type = types.strMatching "symlink|[0-7]{3,4}";
      default = "symlink";
      description = "The mode of a copy, in octal. By default a `source` is linked to, and a `text` has 0644.";
    };
  };
in
{
  options.environment = {
    systemPackages = mkOption {
      type = types.listOf types.package;
      default = [ ];
      description = "Packages to install. Their programs are on the PATH.";
    };
    etc = mkOption {
      type = types.attrsOf (types.submodule file);
      default = { };
      description = "Files in /etc, by their path from there.";
    };
    variables = mkOption {
      type = types.attrsOf (types.either types.str types.path);
      default = { };
      description = "The environment of every job, and of every command of the script.";
    };
  };

  config.environment.variables = lib.mapAttrs (_: lib.mkDefault) {
    PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
    HOME = "/root";
    USER = "root";
    LANG = "C.UTF-8";
  };
}
