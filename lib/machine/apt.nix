# What Debian's packages are asked, and which further ones the guest can install.
{ config, lib, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) list option;

  answers = types.coercedTo (types.listOf types.str) lib.concatLines types.lines;
in
{
  options = {
    apt.available = list types.package "Packages that `apt-get install` finds in the guest, with their dependencies: Debian's, a repository's, or your own in any number of versions.";
    debconf.selections = option answers "" "Answers for packages, as lines for debconf-set-selections(1): `PACKAGE QUESTION TYPE VALUE`.";
  };

  # No command has anyone to ask.
  config.environment.variables.DEBIAN_FRONTEND = lib.mkIf (config.apt.available != [ ]) (lib.mkDefault "noninteractive");
}
