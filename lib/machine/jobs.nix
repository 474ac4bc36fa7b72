# Services that the agent supervises.
{ lib, ... }:
let
  inherit (lib) mkOption types;

  job.options = {
    exec = mkOption {
      type = types.either types.str (types.listOf (types.either types.str types.path));
      description = "A line of bash, or a program and its arguments.";
    };
    after = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "Jobs to start before this one.";
    };
    user = mkOption {
      type = types.str;
      default = "root";
      description = "Whom it runs as.";
    };
    environment = mkOption {
      type = types.attrsOf (types.either types.str types.path);
      default = { };
      description = "Variables beyond the machine's.";
    };
    restart = mkOption {
      type = types.enum [ "no" "on-failure" "always" ];
      default = "no";
      description = "When to start it again after it has ended.";
    };
  };
in
{
  options.jobs = mkOption {
    type = types.attrsOf (types.submodule job);
    default = { };
    description = "Services that start with the machine.";
  };
}
