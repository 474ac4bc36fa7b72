# The option `monitoring.deny`, which keeps a test script from watching the functions of certain programs.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix) listOption;
in
{
  options.monitoring.deny = listOption (types.either types.package types.str) "Programs and libraries that the script [may not watch](../guides/watches.md#what-may-be-watched). Each entry is a package, a file name, a path or a directory. A string may contain the wildcards `*` and `?`.";
}
