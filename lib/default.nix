# `import <store> { }` gives `pkgs`.
let
  plain = import ./pkgs [ ];
in
{
  repositories ? [ ],
}:
if repositories == [ ] then plain else import ./pkgs repositories
