# A package set of `size` derivations, as a fixed point under three overlays.
{ size }:
with builtins;
let
  name = number: "p${toString number}";
  numbers = genList (number: number) size;
  each = numbers: make: listToAttrs (map (n: { name = name n; value = make n; }) numbers);
  every = step: filter (n: n / step * step == n) numbers;
  setup = toFile "setup.sh" "configure && make install";

  mkDerivation =
    attributes:
    derivation (
      {
        name = "${attributes.pname}-${attributes.version}";
        system = "x86_64-linux";
        builder = "/bin/sh";
        args = [ "-e" setup ];
      }
      // attributes
    )
    // { overrideAttrs = change: mkDerivation (attributes // change attributes); };

  base =
    final:
    each numbers (
      n:
      mkDerivation {
        pname = name n;
        version = "1.0";
        outputs = if bitAnd n 3 == 0 then [ "out" "dev" ] else [ "out" ];
        buildInputs = map (d: final.${name (n / d)}) (if n == 0 then [ ] else [ 2 3 5 7 ]);
        configureFlags = [ "--prefix=${placeholder "out"}" "--with-number=${toString n}" ];
        doCheck = true;
      }
    );
  overlay =
    step: change: final: previous:
    each (every step) (n: previous.${name n}.overrideAttrs (change final));
  overlays = [
    (overlay 3 (_: _: { version = "2.0"; }))
    (overlay 5 (_: old: { configureFlags = old.configureFlags ++ [ "--enable-debug" ]; }))
    (overlay 7 (final: old: { tool = if old.pname == "p0" then null else "${final.p0}/bin/tool"; }))
  ];
  extend = below: overlay: final: let previous = below final; in previous // overlay final previous;
  packages = foldl' extend base overlays packages;
in
hashString "sha256" (concatStringsSep " " (map (package: package.drvPath) (attrValues packages)))
