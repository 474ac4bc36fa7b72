# The built-in variants: `coverage`, `debug`, `asan` and `ubsan`. A variant is another way to build
# a package, and is written as a function from a package to a package. They all add setup.sh to the
# build, which sets the compiler's flags for the package's variants.
{
  lib,
  debian,
  runCommandCC,
}:
let
  toStore = path: builtins.toFile (baseNameOf path) (builtins.readFile path);
  setup = builtins.toFile "variants.sh" ''
    _countersSource=${toStore ./counters.c}
    _gccScript=${toStore ./instrument-gcc.sh}
    _othersScript=${toStore ./instrument-others.sh}
    _packScript=${toStore ./pack-notes.sh}
    ${builtins.readFile ./setup.sh}
  '';
  # `extraAttributes package old` returns the attributes that this variant adds to the derivation.
  instrument =
    extraAttributes: package:
    package.overrideAttrs (old: { __variantSetup = setup; } // extraAttributes package old);

  # A sanitizer's variant adds the input `runtime`. That input installs the sanitizer's library wherever the
  # package runs, and its setup hook links the package's dependants with that library.
  sanitizer =
    name: version:
    let
      runtime = runCommandCC "${name}-runtime" { buildInputs = [ debian.packages."lib${name}${version}" ]; } ''
        mkdir -p "$out/nix-support"
        cc -DKIND='"${name}"' -DLIBRARY='"lib${name}.so.${version}"' -O1 -fPIC -c -o "$out/options.o" -x c ${toStore ./sanitizer.c}
        flags="-Wl,$out/options.o,--push-state,--no-as-needed,-l${name},--pop-state"
        echo "_sanitizerFlags+=' $flags'; export NIX_CFLAGS_LINK+=' $flags'" >"$out/nix-support/setup-hook"
        touch "$out/nix-support/sanitizer"
      '';
    in
    instrument (_: old: { buildInputs = old.buildInputs or [ ] ++ [ runtime ]; });
in
{
  coverage = instrument (package: _: { __origins = __sourceOrigins (package.build or package).drvPath; });
  debug = instrument (_: _: { });
  asan = sanitizer "asan" "8";
  ubsan = sanitizer "ubsan" "1";
}
