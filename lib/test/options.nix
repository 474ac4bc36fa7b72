# What a spec may say.
{ lib, ... }:
let
  inherit (lib) mkOption types;
in
{
  options = {
    name = mkOption {
      type = types.str;
      default = "test";
      description = "The name of the test, in reports.";
    };
    nodes = mkOption {
      type = types.attrsOf types.moduleDefinitions;
      default = { };
      description = "The machines, each as a module.";
    };
    defaults = mkOption {
      type = types.moduleDefinitions;
      default = { };
      description = "A module for every node.";
    };
    testScript = mkOption {
      type = types.either types.str (types.raw // { description = "a function"; check = lib.isFunction; });
      description = "The Python script, or a function from `{ nodes, ... }` to it.";
    };
    globalTimeout = mkOption {
      type = types.ints.positive;
      default = 3600;
      description = "Seconds after which the test fails.";
    };
    cache = mkOption {
      type = types.bool;
      default = true;
      description = "Whether a pass is remembered.";
    };
    meta = mkOption {
      type = types.attrsOf types.raw;
      default = { };
      description = "Anything about the test. It changes no result.";
    };
  };
}
