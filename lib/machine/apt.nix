# Options for the Debian packages that a machine can install while it runs, and for debconf's answers.
{ config, lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix) listOption option;

  linesOrList = types.coercedTo (types.listOf types.str) lib.concatLines types.lines;
in
{
  options = {
    apt.available = listOption types.package "Packages that `apt-get install` can install on the running machine, together with their dependencies. They can come from Debian or another repository, or be your own packages, in any number of versions.";
    debconf.selections =
      option linesOrList ""
        "Answers to the questions that packages ask during installation, as lines for debconf-set-selections(1): `PACKAGE QUESTION TYPE VALUE`.";
  };

  # Nobody is there to answer a package's questions during a test.
  config.environment.variables.DEBIAN_FRONTEND = lib.mkIf (config.apt.available != [ ]) (
    lib.mkDefault "noninteractive"
  );
}
