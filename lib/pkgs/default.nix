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
    fetchurl = import ./fetchurl.nix lib;
    localDeb = import ./local-deb.nix { inherit lib debian; };
    ninja = debian.packages.ninja-build;
    autoreconfHook = debian.group "autoreconf" [ "autoconf" "automake" "autopoint" "gettext" "libtool" ] // {
      regeneratesConfigure = true;
    };
    runTest = import ../test { inherit lib pkgs debian; };
  };

  pkgs = debian.packages // helpers;
in
pkgs
