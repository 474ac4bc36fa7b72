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
      debian.forEachPackage (name: varied.debian (fromSource lib.const) name debian.packages.${name})
    else
      debian.packages;
  further = import ./repositories.nix { inherit lib debian; } repositories;
  packages = if repositories == [ ] then debians else debians // further.packages;

  helpers = import ./writers.nix stdenv // import ./linux.nix { inherit lib pkgs debian; } // {
    inherit pkgs;
    # The functions below.
    inherit lib;
    # It has `mkDerivation`.
    inherit (stdenv) stdenv;
    # The same as `stdenv`, without the compiler.
    inherit (stdenv) stdenvNoCC;
    # Builds [your own sources](packages.md#your-own-sources).
    inherit (stdenv.stdenv) mkDerivation;
    # Debian's packages, even those whose names a helper has.
    debian = packages;
    # Takes a file and a set, and calls the function in that file with the set and with the packages that it names.
    callPackage = lib.callPackageWith pkgs;
    # A download. `urls` are tried in turn. Without a hash it fails, and shows the right one.
    fetchurl = import ./fetchurl.nix lib;
    # Takes a name, and [rebuilds](packages.md#rebuilding-debians-packages) that Debian package.
    fromSource = fromSource (if varied.isActive then varied.rebuilt else lib.const);
    # Takes [your own `.deb`](packages.md#your-own-deb), or a list of them.
    localDeb = import ./local-deb.nix { inherit lib debian; inherit (further) attributes; };
    # Python with [pip's requirements](packages.md#pythons).
    pythonEnv = import ./python.nix { inherit lib debian; inherit (helpers) runCommand runCommandCC; };
    # Debian's `ninja-build`.
    ninja = debian.packages.ninja-build;
    # As an input, it has `configure` written anew.
    autoreconfHook = debian.group "autoreconf" [ "autoconf" "automake" "autopoint" "gettext" "libtool" ] // {
      regeneratesConfigure = true;
    };
    # Takes a [spec](tests.md), and gives the test as a derivation.
    runTest = import ../test { inherit lib pkgs debian settings; };
    # The same as `runTest`, for a spec of [`store converge`](converge.md).
    runConverge = import ../converge { inherit lib pkgs debian; };
    __helpers = lib.attrNames helpers;
    __substitutesFor = varied.substitutes (fromSource lib.const);
  };

  pkgs = packages // helpers;
in
pkgs
