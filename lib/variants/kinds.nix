# The variants that are always there, each a function from a package to a package.
{ lib, debian, runCommandCC }:
let
  file = path: builtins.toFile (baseNameOf path) (builtins.readFile path);
  setup = builtins.toFile "variants.sh" ''
    _countersSource=${file ./counters.c}
    _gccScript=${file ./instrument-gcc.sh}
    _othersScript=${file ./instrument-others.sh}
    _packScript=${file ./pack-notes.sh}
    ${builtins.readFile ./setup.sh}
  '';
  instrument = change: package: package.overrideAttrs (old: { __variantSetup = setup; } // change package old);

  # What a sanitized package needs wherever it runs, and what its dependants have to be linked with.
  sanitizer =
    name: version:
    let
      runtime = runCommandCC "${name}-runtime" { buildInputs = [ debian.packages."lib${name}${version}" ]; } ''
        mkdir -p "$out/nix-support"
        cc -DKIND='"${name}"' -DLIBRARY='"lib${name}.so.${version}"' -O1 -fPIC -c -o "$out/options.o" -x c ${file ./sanitizer.c}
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
