# The settings with which a spec wants its `pkgs` to be made, merged from the spec and all that it imports.
spec:
let
  lib = import ../base;
  top = lib.evalModules {
    modules = [ ./options.nix ];
    definitions = [ { where = "the spec"; value = spec; } ];
    specialArgs.pkgs = import ../. { };
  };
in
{ inherit (top.unchecked) repositories variants replacements; }
