# `pkgs`: every Debian package by its name, and the helpers. A helper hides a package of its name.
repositories:
let
  lib = import ../base;
  debian = import ./debian.nix;
  stdenv = import ./stdenv.nix { inherit lib debian; };

  further = import ./repositories.nix { inherit lib debian; } repositories;
  packages = if repositories == [ ] then debian.packages else debian.packages // further.packages;

  helpers = import ./writers.nix stdenv // import ./linux.nix { inherit lib pkgs debian; } // {
    inherit lib pkgs;
    inherit (stdenv) stdenv stdenvNoCC;
    inherit (stdenv.stdenv) mkDerivation;
    debian = packages;
    callPackage = lib.callPackageWith pkgs;
    fetchurl = import ./fetchurl.nix lib;
    localDeb = import ./local-deb.nix { inherit lib debian; inherit (further) attributes; };
    ninja = debian.packages.ninja-build;
    autoreconfHook = debian.group "autoreconf" [ "autoconf" "automake" "autopoint" "gettext" "libtool" ] // {
      regeneratesConfigure = true;
    };
    runTest = import ../test { inherit lib pkgs debian; };
  };

  pkgs = packages // helpers;
in
pkgs
