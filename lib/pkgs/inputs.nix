# The packages that a build is given, and which of their outputs it gets.
lib: rec {
  # The packages in the attributes `names` of `given`, a package called `name`.
  listed =
    name: given: names:
    lib.concatMap (
      attribute:
      map (
        input:
        if lib.isString input && !lib.hasPrefix "/" input then
          throw "${lib.locate attribute given name}: ${attribute} takes packages, such as pkgs.${input}, not their names"
        else
          input
      ) (lib.filter (input: input != null) (lib.flatten (given.${attribute} or [ ])))
    ) names;

  # Those of the outputs `names` that a package has besides its first, unless one was chosen.
  further =
    names: input:
    lib.optionals (lib.isDerivation input && !input.outputSpecified or false) (
      map (name: input.${name}) (
        lib.filter (name: lib.elem name names && name != input.outputName or "out") (input.outputs or [ ])
      )
    );

  toRun = lib.concatMap (input: [ input ] ++ further [ "out" "bin" "lib" ] input);
  toDevelop = lib.concatMap (further [ "dev" ]);
  toBuild = inputs: toRun inputs ++ toDevelop inputs;

  # The names of the Debian packages that the default phases need for these sources and patches.
  unpackers =
    given:
    let
      nameOf = file: if lib.isAttrs file then file.name or "" else toString file;
      any = pattern: lib.any (file: builtins.match pattern (nameOf file) != null);
      runs = phase: switch: !(given ? buildCommand || given ? ${phase} || given.${switch} or false == true);
      sources = lib.optionals (runs "unpackPhase" "dontUnpack") (lib.flatten [ given.src or given.srcs or [ ] ]);
      patches = lib.optionals (runs "patchPhase" "dontPatch") (lib.flatten (given.patches or [ ]));
    in
    lib.attrNames (
      lib.filterAttrs (_: needed: needed) {
        unzip = any ".*\\.zip" sources;
        zstd = any ".*\\.(tar\\.|t)zst" sources;
        lzip = any ".*\\.tar\\.lz" sources;
        xz-utils = any ".*\\.(tar\\.xz|txz|tar\\.lzma)" sources || any ".*\\.xz" patches;
        bzip2 = any ".*\\.(tar\\.bz2|tbz2?)" sources || any ".*\\.bz2" patches;
        patch = patches != [ ];
      }
    );
}
