# The option `monitoring.deny`, which keeps a test script from watching certain programs. To watch a
# program is to observe its function calls while it runs, with the script's method `watch`.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix) listOption;
in
{
  options.monitoring.deny = listOption (types.either types.package types.str) "Programs and libraries whose functions the test script [may not observe](../guides/watches.md#what-may-be-watched) with the method `watch`. Each entry is a package, a file name, a path or a directory. A string may contain the wildcards `*` and `?`.";
}
