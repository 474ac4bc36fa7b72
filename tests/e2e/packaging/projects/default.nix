# A project for each build system. `two`, `three` and `four` each link the library of the project
# before them.
{ pkgs, ... }:
rec {
  # All projects get the same tools, so that they share one root file system, which
  # support/packages.nix has installed already.
  build =
    attributes:
    pkgs.mkDerivation (
      {
        nativeBuildInputs = with pkgs; [ autoconf automake cargo cmake libtool meson pkgconf unzip zlib1g-dev zstd ];
        doCheck = true;
      }
      // attributes
    );

  one = build {
    name = "one";
    src = ./autotools;
    outputs = [ "out" "dev" "lib" "doc" ];
    buildInputs = [ pkgs.zlib1g-dev ];
  };
  two = build {
    name = "two";
    src = ./cmake;
    outputs = [ "out" "dev" "lib" ];
    buildInputs = [ one ];
    cmakeFlags = [ "-DSTEP=1" ];
  };
  three = build {
    name = "three";
    src = ./meson;
    buildInputs = [ two ];
    __structuredAttrs = true;
    mesonFlags = [ "-Dstep=3 - 2" "-Dbuildtype=plain" ];
  };
  four = build { name = "four"; src = ./make; buildInputs = [ three ]; };
  five = build { name = "five"; src = ./cargo; };

  all = [ one two three four five ];
  count = pkgs.runCommand "count" { nativeBuildInputs = all; } "(one; two; three; four; crab) | xargs >$out";
}
