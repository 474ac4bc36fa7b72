# The entry point of the Nix library: `import <store> { }` returns the package set, `pkgs`.
let
  # Every import without settings shares this set, so that it is evaluated only once.
  defaultPkgs = import ./pkgs { };
in
{
  repositories ? [ ],
  variants ? { },
  replacements ? { },
}@settings:
if repositories == [ ] && variants == { } && replacements == { } then defaultPkgs else import ./pkgs settings
