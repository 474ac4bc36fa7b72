# The packages `server` and `libfoo`, which the examples in docs/guides/variants.md name.
{ pkgs }:
let
  libfoo = pkgs.mkDerivation {
    name = "libfoo";
    src = ./libfoo;
    buildPhase = "cc -shared -fPIC -o libfoo.so foo.c";
    installPhase = "install -D libfoo.so $out/lib/libfoo.so";
  };
in
pkgs.mkDerivation {
  name = "server";
  src = ./server;
  buildInputs = [ libfoo ];
  buildPhase = "cc -o server server.c -lfoo";
  installPhase = "install -D server $out/bin/server";
}
