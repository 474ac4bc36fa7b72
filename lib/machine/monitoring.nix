# Programs that a script may not watch.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) list;
in
{
  options.monitoring.deny = list (types.either types.package types.str) "Programs and libraries that [may not be watched](watches.md#what-may-be-watched): packages, names, paths or folders. A text may have `*` and `?`.";
}
