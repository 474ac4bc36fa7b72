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
  # The standard build script sources the file that `__variantSetup` names.
  instrument =
    extraAttributes: package:
    package.overrideAttrs (old: { __variantSetup = setup; } // extraAttributes package old);

  # A sanitizer's variant adds the input `runtime`. Through that input, the sanitizer's library is
  # installed wherever the package runs. The input's setup hook links the package's dependants with the
  # library. `version` is the number in the library's soname.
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
  # `__origins` maps the store path of each source to its path in the user's repository, for the coverage
  # report. In a rebuilt Debian package, the derivation that compiles the sources is `package.build`.
  coverage = instrument (package: _: { __origins = __sourceOrigins (package.build or package).drvPath; });
  debug = instrument (_: _: { });
  asan = sanitizer "asan" "8";
  ubsan = sanitizer "ubsan" "1";
}
