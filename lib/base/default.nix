# `lib`, the function library for the Nix files that describe tests and packages. It has the
# commonly used functions of the `lib` of nixpkgs, under the same names. The comment above a
# function is its entry in docs/reference/library.md.
let
  lib =
    import ./functions.nix lib
    // import ./lists.nix lib
    // import ./sets.nix lib
    // import ./strings.nix lib
    // import ./packages.nix lib
    // import ./sources.nix lib
    // import ../modules/properties.nix lib
    // import ../modules/evaluate.nix lib
    // {
      types = import ../modules/types.nix lib;
    };
in
lib
