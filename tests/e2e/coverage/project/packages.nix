# The sample packages whose coverage the tests measure: a C library and its program, C++ and Rust.
{ pkgs }:
rec {
  libword = pkgs.mkDerivation { pname = "libword"; version = "1"; src = ./lib; };
  app = pkgs.mkDerivation {
    name = "app-2.0";
    src = ./app;
    buildInputs = [ libword ];
    installPhase = "mkdir -p $out/bin; cc -O2 -o $out/bin/app main.c -lword";
  };
  shapes = pkgs.runCommandCC "shapes" { } "cp ${./shapes.cc} shapes.cc; c++ -O2 -o $out shapes.cc";
  tool = pkgs.mkDerivation {
    name = "tool";
    src = ./tool;
    # Only cargo is needed. This longer list reuses a root file system from support/packages.nix.
    nativeBuildInputs = with pkgs; [ autoconf automake cargo cmake libtool meson pkgconf unzip zlib1g-dev zstd ];
  };
}
