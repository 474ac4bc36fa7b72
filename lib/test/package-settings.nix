# Reads `repositories`, `variants` and `replacements` from a test's spec and the modules that it imports.
# The command line needs them first, to create the `pkgs` with which it then calls the spec.
spec:
let
  lib = import ../base;
  evaluatedSpec = lib.evalModules {
    modules = [ ./options.nix ];
    definitions = [
      {
        where = "the spec";
        value = spec;
      }
    ];
    specialArgs.pkgs = import ../. { };
  };
in
{
  inherit (evaluatedSpec.unchecked) repositories variants replacements;
}
