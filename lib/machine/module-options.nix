# Options that serve the modules themselves, as in NixOS, and do not configure the machine.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix) listOption option;
in
{
  options = {
    assertions = listOption types.raw "Conditions on the machine's configuration, each as `{ assertion, message }`. If an assertion is false, the test fails with its message before any machine starts.";
    warnings = listOption types.str "Messages to print as warnings when the test is evaluated.";
    _module.args =
      option (types.lazyAttrsOf types.raw) { }
        "Additional arguments that are passed to the machine's modules.";
    system.stateVersion =
      option types.str ""
        "This option has no effect. It exists because many NixOS modules set it.";
  };
}
