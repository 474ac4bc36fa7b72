# `import <store> { }` gives `pkgs`.
let
  plain = import ./pkgs { };
in
{
  repositories ? [ ],
  variants ? { },
  replacements ? { },
}@settings:
if repositories == [ ] && variants == { } && replacements == { } then plain else import ./pkgs settings
