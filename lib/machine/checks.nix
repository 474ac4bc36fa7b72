# What modules have beside the machine's own options.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) list option;
in
{
  options = {
    assertions = list types.raw "Each `{ assertion, message }` whose assertion is false stops the test before it starts.";
    warnings = list types.str "Shown when the spec is evaluated.";
    _module.args = option (types.lazyAttrsOf types.raw) { } "Further arguments for modules.";
    system.stateVersion = option types.str "" "Taken for the sake of NixOS modules. It changes nothing.";
  };
}
