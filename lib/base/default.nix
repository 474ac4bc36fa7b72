# `lib`: the functions of nixpkgs' library that specs commonly use, under the same names.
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
