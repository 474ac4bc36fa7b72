# Generates docs/reference/library.md, the reference of `pkgs` and `lib`.
# The description of each function is the comment directly above its definition.
let
  pkgs = import ./. { };
  inherit (pkgs) lib;

  # Returns the comment above the definition of `set.${name}` as one line, or "" if there is none.
  commentOn =
    set: name:
    let
      position = builtins.unsafeGetAttrPos name set;
      # This library is built into `store`, whose evaluator sees it in the directory "/<store>".
      file = ./. + lib.removePrefix "/<store>" position.file;
      lines = lib.splitString "\n" (builtins.readFile file);
      commentLinesAbove =
        lineNumber:
        let
          comment = builtins.match " *# (.*)" (lib.elemAt lines (lineNumber - 2));
        in
        if lineNumber < 2 || comment == null then [ ] else commentLinesAbove (lineNumber - 1) ++ comment;
    in
    if position == null then "" else toString (commentLinesAbove position.line);

  # Returns a table of the functions that have a description or named arguments, and then a list of the rest.
  describeFunctions =
    prefix: set: names:
    let
      argumentsOf =
        name: lib.optionals (builtins.isFunction set.${name}) (lib.attrNames (lib.functionArgs set.${name}));
      signature =
        name:
        prefix
        + name
        + lib.optionalString (argumentsOf name != [ ]) " { ${lib.concatStringsSep ", " (argumentsOf name)} }";
      hasRow = name: commentOn set name != "" || argumentsOf name != [ ];
      rows = map (name: "| `${signature name}` | ${commentOn set name} |\n") (lib.filter hasRow names);
      others = map (name: "`${name}`") (lib.filter (name: !hasRow name) names);
    in
    lib.optionalString (rows != [ ]) "\n| Name | Description |\n|---|---|\n${lib.concatStrings rows}"
    + lib.optionalString (others != [ ]) "\nThese work as in nixpkgs: ${lib.concatStringsSep ", " others}.\n";

  section =
    title: file:
    let
      functions = import file lib;
    in
    "\n### ${title}\n" + describeFunctions "lib." functions (lib.attrNames functions);
  # `pkgs.__helpers` lists the names in `pkgs` that are defined in pkgs/default.nix, not by Debian.
  helperNames = lib.filter (name: !lib.hasPrefix "__" name && name != "pkgs") pkgs.__helpers;
in
''
  # The Nix library

  This page is generated from `lib/`. The guide to [packages](../guides/packages.md) explains `mkDerivation` and Debian's packages.

  ## `pkgs`

  `pkgs.NAME` is the Debian package called `NAME`, unless `NAME` is one of the following helpers. If a function takes a
  set with a few fixed attributes, its row lists them in braces.
''
+ describeFunctions "pkgs." pkgs helperNames
+ "\n## `lib`\n\nUnless a description says otherwise, these functions have the same names and arguments as in the `lib` of nixpkgs.\n"
+ section "Functions" ./base/functions.nix
+ section "Lists" ./base/lists.nix
+ section "Sets" ./base/sets.nix
+ section "Strings" ./base/strings.nix
+ section "Packages" ./base/packages.nix
+ section "Sources" ./base/sources.nix
+ section "Writing modules" ./modules/properties.nix
+ section "Evaluating modules" ./modules/evaluate.nix
+ "\n### `lib.types`\n"
+ describeFunctions "" lib.types (lib.attrNames lib.types)
