# `pkgs`: every Debian package by its name, and the helpers. A helper hides a package of its name.
let
  lib = import ../base;
  debian = import ./debian.nix;
  stdenv = import ./stdenv.nix { inherit lib debian; };

  helpers = import ./writers.nix stdenv // {
    inherit lib pkgs;
    inherit (stdenv) stdenv stdenvNoCC;
    inherit (stdenv.stdenv) mkDerivation;
    debian = debian.packages;
    callPackage = lib.callPackageWith pkgs;
    runTest = import ../test { inherit lib pkgs debian; };
  };

  pkgs = debian.packages // helpers;
in
pkgs
