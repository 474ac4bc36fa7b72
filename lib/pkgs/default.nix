# `pkgs`: every Debian package by its name, and the helpers. A helper hides a package of its name.
{
  repositories ? [ ],
  variants ? { },
  replacements ? { },
  # See ../variants.
  origin ? "variants",
  without ? [ ],
}@settings:
let
  lib = import ../base;
  debian = import ./debian.nix;
  stdenvWith = vary: import ./stdenv.nix { inherit lib debian vary; };
  plain = stdenvWith lib.const;
  stdenv = if varied.isActive then stdenvWith varied.own else plain;
  fromSource = import ./from-source.nix { inherit lib debian; inherit (plain.stdenv) mkDerivation; };

  varied = import ../variants {
    inherit lib variants replacements origin without;
    kinds = import ../variants/kinds.nix { inherit lib debian; inherit (import ./writers.nix plain) runCommandCC; };
    scopeWithout = without: import ./. (settings // { inherit without; });
  };

  debians =
    if varied.isActive then
      __debianPackages (name: varied.debian (fromSource lib.const) name debian.packages.${name})
    else
      debian.packages;
  further = import ./repositories.nix { inherit lib debian; } repositories;
  packages = if repositories == [ ] then debians else debians // further.packages;

  helpers = import ./writers.nix stdenv // import ./linux.nix { inherit lib pkgs debian; } // {
    inherit lib pkgs;
    inherit (stdenv) stdenv stdenvNoCC;
    inherit (stdenv.stdenv) mkDerivation;
    debian = packages;
    callPackage = lib.callPackageWith pkgs;
    fetchurl = import ./fetchurl.nix lib;
    fromSource = fromSource (if varied.isActive then varied.rebuilt else lib.const);
    localDeb = import ./local-deb.nix { inherit lib debian; inherit (further) attributes; };
    pythonEnv = import ./python.nix { inherit lib debian; inherit (helpers) runCommand runCommandCC; };
    ninja = debian.packages.ninja-build;
    autoreconfHook = debian.group "autoreconf" [ "autoconf" "automake" "autopoint" "gettext" "libtool" ] // {
      regeneratesConfigure = true;
    };
    runTest = import ../test { inherit lib pkgs debian settings; };
    runConverge = import ../converge { inherit lib pkgs debian; };
    __substitutesFor = varied.substitutes (fromSource lib.const);
  };

  pkgs = packages // helpers;
in
pkgs
