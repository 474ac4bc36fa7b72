{ mkDerivation, zlib1g-dev }:
mkDerivation {
  name = "greetd";
  src = ./src;
  buildInputs = [ zlib1g-dev ];
  buildPhase = "cc -O2 -Wall -o greetd main.c -lz";
  installPhase = "install -D greetd $out/bin/greetd";
}
