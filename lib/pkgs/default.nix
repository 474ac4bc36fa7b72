# `pkgs`, the package set. It has every Debian package under its name, and helpers for building packages
# and tests. The comment above a helper is its entry in docs/reference/library.md.
{
  # Additional apt repositories, whose packages join the set.
  repositories ? [ ],
  # These two select packages to build in another way, and packages to replace with others.
  variants ? { },
  replacements ? { },
  # ../variants/default.nix explains these two internal arguments.
  variantsLocation ? "variants",
  skippedReplacements ? [ ],
}@settings:
let
  lib = import ../base;
  debian = import ./debian.nix;

  variantRules = import ../variants {
    inherit
      lib
      variants
      replacements
      variantsLocation
      skippedReplacements
      ;
    builtInVariants = import ../variants/kinds.nix {
      inherit lib debian;
      inherit (import ./writers.nix plainStdenvs) runCommandCC;
    };
    pkgsWithout = skippedReplacements: import ./. (settings // { inherit skippedReplacements; });
  };

  # A variant is another way to build a package, such as with coverage counters. Passing `lib.const`
  # as `applyVariants` leaves every package unchanged. The names below that start with "plain" do that.
  makeStdenvs = applyVariants: import ./stdenv.nix { inherit lib debian applyVariants imageTools; };
  imageTools = (import ./image.nix).tools (import ./writers.nix plainStdenvs);
  plainStdenvs = makeStdenvs lib.const;
  stdenvs = if variantRules.isActive then makeStdenvs variantRules.applyToOwn else plainStdenvs;
  makeFromSource = import ./from-source.nix {
    inherit lib debian;
    inherit (plainStdenvs.stdenv) mkDerivation;
  };
  plainFromSource = makeFromSource lib.const;

  debianPackages =
    if variantRules.isActive then
      debian.forEachPackage (name: variantRules.applyToDebian plainFromSource name debian.packages.${name})
    else
      debian.packages;
  extraRepositories = import ./repositories.nix { inherit lib debian; } repositories;
  packages = if repositories == [ ] then debianPackages else debianPackages // extraRepositories.packages;

  pythonEnvironments = import ./python.nix {
    inherit lib debian;
    inherit (helpers) runCommand runCommandCC;
  };
  projects = import ./projects {
    inherit lib debian pythonEnvironments;
    inherit (stdenvs) stdenv;
    plainStdenv = plainStdenvs.stdenv;
  };

  helpers =
    import ./writers.nix stdenvs
    // import ./linux.nix { inherit lib pkgs debian; }
    // {
      inherit pkgs;
      # The function library, which the next section describes.
      inherit lib;
      # The standard build environment, with a C and C++ compiler. Its function `mkDerivation` builds a package.
      inherit (stdenvs) stdenv;
      # The standard build environment without a compiler. Its function `mkDerivation` builds a package.
      inherit (stdenvs) stdenvNoCC;
      # Builds a package from [your own sources](../guides/packages.md#your-own-sources).
      inherit (stdenvs.stdenv) mkDerivation;
      # All Debian packages by name. Use `pkgs.debian.NAME` if a helper in this table has the same
      # name as the package.
      debian = packages;
      # `callPackage file arguments` calls the function in `file` with the set `arguments`. Each
      # other argument that the function declares is taken from `pkgs`.
      callPackage = lib.callPackageWith pkgs;
      # Downloads a file and checks its hash. The `urls` are tried in order. Without a hash, the download fails and the error shows the correct hash.
      fetchurl = import ./fetchurl.nix lib;
      # Takes the name of a Debian package, and [rebuilds](../guides/packages.md#rebuilding-debians-packages) the package from its source.
      fromSource = makeFromSource (if variantRules.isActive then variantRules.applyToRebuilt else lib.const);
      # Makes a package of [your own `.deb` file](../guides/packages.md#your-own-deb), or of a list of such files.
      localDeb = import ./local-deb.nix {
        inherit lib debian;
        repositoryAttributes = extraRepositories.attributes;
      };
      # Creates a Python environment with the packages of a [pip requirements file](../guides/packages.md#python-packages), which is its argument `requirements`. With the argument `project` instead, it has a [Python project](../guides/python.md) and that project's dependencies.
      pythonEnv =
        arguments:
        if arguments ? project then projects.pythonProject arguments else pythonEnvironments.fromRequirements arguments;
      # Its function `buildRustPackage` builds a [Cargo project](../guides/rust.md) with the dependencies in `Cargo.lock`.
      rustPlatform = { inherit (projects) buildRustPackage; };
      # Builds an [npm project](../guides/node.md) with the dependencies in `package-lock.json`.
      inherit (projects) buildNpmPackage;
      # Builds a [Go module](../guides/go.md) with the dependencies in `go.sum`.
      inherit (projects) buildGoModule;
      # Debian's package `ninja-build`, under the name that it has in nixpkgs.
      ninja = debian.packages.ninja-build;
      # Add this package to `nativeBuildInputs` to regenerate the `configure` script with autoreconf before the build.
      autoreconfHook =
        debian.group "autoreconf" [
          "autoconf"
          "automake"
          "autopoint"
          "gettext"
          "libtool"
        ]
        // {
          # `mkDerivation` runs autoreconf if a native input has this attribute.
          regeneratesConfigure = true;
        };
      # Takes a [spec](../guides/tests.md), the set that describes a test's machines and its script,
      # and returns a derivation that runs the test.
      runTest = import ../test {
        inherit
          lib
          pkgs
          debian
          settings
          ;
      };
      # Takes a set that names a Puppet, Ansible or shell configuration script, and returns a
      # derivation that checks the script for idempotence, as [`store converge`](../guides/converge.md) does.
      runConverge = import ../converge { inherit lib pkgs debian; };
      # Internal: the names of the helpers, from which ../reference.nix generates library.md.
      __helpers = lib.attrNames helpers;
      # Internal: takes a string of store paths, and returns the variants and replacements to install in
      # place of their Debian dependencies.
      __substitutesFor = variantRules.substitutesFor plainFromSource;
    };

  pkgs = packages // helpers;
in
pkgs
