# Builds the watched programs. A name that ends in 0 or 2 gives the program's optimisation level.
{ pkgs }:
with pkgs;
mkDerivation {
  name = "programs";
  src = ./src;
  # Only cargo's rustc is needed. This longer list reuses a root file system from support/packages.nix.
  nativeBuildInputs = [ autoconf automake cargo cmake libtool meson pkgconf unzip zlib1g-dev zstd ];
  buildCommand = ''
    mkdir -p $out/bin $out/lib; cd $src
    cc -g -O2 -fPIC -shared -o $out/lib/libstock.so stock.c
    cp $out/lib/libstock.so $out/lib/libplugin.so
    shop() { name=$1; shift; cc "$@" -o $out/bin/$name shop.c -L$out/lib -lstock -Wl,-rpath,$out/lib; }
    shop shop-fixed -z execstack -gdwarf-4 -gz -O1 -fno-pie -no-pie
    shop shop-bare -O2
    for level in 0 2; do
      shop shop$level -g -O$level
      c++ -g -O$level -o $out/bin/bank$level bank.cc
      rustc --edition 2021 -g -C opt-level=$level -C prefer-dynamic=no -o $out/bin/farm$level farm.rs
    done
  '';
}
