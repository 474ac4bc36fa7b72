# Reads `repositories`, `variants` and `replacements` from a spec (the Nix file that describes a
# test) and the modules that it imports. These three options change `pkgs`. So the `store` command
# reads them first, creates `pkgs` from them, and then calls the spec's function again with
# that `pkgs`.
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
  # `unchecked` is the configuration without the check for unknown options.
  inherit (evaluatedSpec.unchecked) repositories variants replacements;
}
