# The entry point of the Nix library: `import <store> { }` returns the package set, `pkgs`.
# `repositories` adds apt repositories, `variants` builds packages in another way (such as with a
# sanitizer), and `replacements` swaps packages for others; see test/options.nix.
let
  # Every import without these arguments shares this set, so that it is evaluated only once.
  defaultPkgs = import ./pkgs { };
in
{
  repositories ? [ ],
  variants ? { },
  replacements ? { },
}@settings:
if repositories == [ ] && variants == { } && replacements == { } then defaultPkgs else import ./pkgs settings
