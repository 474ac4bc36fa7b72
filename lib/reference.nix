# The text of docs/reference/library.md. A definition's description is the comment above it.
let
  pkgs = import ./. { };
  inherit (pkgs) lib;

  linesOf = file: lib.splitString "\n" (builtins.readFile file);
  commentOn =
    set: name:
    let
      place = builtins.unsafeGetAttrPos name set;
      above =
        number:
        let
          found = builtins.match " *# (.*)" (lib.elemAt (linesOf (fileOf place)) (number - 2));
        in
        if number < 2 || found == null then [ ] else above (number - 1) ++ found;
    in
    if place == null then "" else toString (above place.line);
  fileOf = place: ./. + lib.removePrefix "/<store>" place.file;

  table =
    prefix: set: names:
    let
      arguments = name: lib.optionals (builtins.isFunction set.${name}) (lib.attrNames (lib.functionArgs set.${name}));
      shown = name: prefix + name + lib.optionalString (arguments name != [ ]) " { ${lib.concatStringsSep ", " (arguments name)} }";
      isDescribed = name: commentOn set name != "" || arguments name != [ ];
      rows = map (name: "| `${shown name}` | ${commentOn set name} |\n") (lib.filter isDescribed names);
      others = map (name: "`${name}`") (lib.filter (name: !isDescribed name) names);
    in
    lib.optionalString (rows != [ ]) "\n| Name | |\n|---|---|\n${lib.concatStrings rows}"
    + lib.optionalString (others != [ ]) "\n${lib.optionalString (rows != [ ]) "Also "}${lib.concatStringsSep ", " others}.\n";

  part = title: file: let set = import file lib; in "\n### ${title}\n" + table "lib." set (lib.attrNames set);
  helpers = lib.filter (name: !lib.hasPrefix "__" name && name != "pkgs") pkgs.__helpers;
in
''
  # The Nix library

  This page is generated from `lib/`. [Packages](packages.md) explains `mkDerivation` and Debian's packages.

  ## `pkgs`

  Beside these, `pkgs.NAME` is Debian's package of that name.
''
+ table "pkgs." pkgs helpers
+ "\n## `lib`\n\nNames and arguments are those of nixpkgs.\n"
+ part "Functions" ./base/functions.nix
+ part "Lists" ./base/lists.nix
+ part "Sets" ./base/sets.nix
+ part "Strings" ./base/strings.nix
+ part "Packages" ./base/packages.nix
+ part "Sources" ./base/sources.nix
+ part "Writing modules" ./modules/properties.nix
+ part "Evaluating modules" ./modules/evaluate.nix
+ "\n### `lib.types`\n"
+ table "" lib.types (lib.attrNames lib.types)
