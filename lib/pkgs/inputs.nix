# Functions that work out the inputs of a `mkDerivation` build: which packages, and which of their outputs.
lib:
let
  # Returns the outputs of a package that are in `outputNames`, except for its default output.
  # A package whose output the user has selected, as in `foo.lib`, adds no others.
  otherOutputs =
    outputNames: package:
    lib.optionals (lib.isDerivation package && !package.outputSpecified or false) (
      map (name: package.${name}) (
        lib.filter (name: lib.elem name outputNames && name != package.outputName or "out") (package.outputs or [ ])
      )
    );
in
rec {
  # Returns the packages that are listed in the named attributes of `arguments`, such as `buildInputs`.
  # `packageName` is the name of the package that is being built, for error messages.
  listedIn =
    packageName: arguments: attributeNames:
    lib.concatMap (
      attribute:
      map (
        input:
        if lib.isString input && !lib.hasPrefix "/" input then
          throw "${
            lib.locate attribute arguments packageName
          }: ${attribute} takes packages, such as pkgs.${input}, not their names"
        else
          input
      ) (lib.filter (input: input != null) (lib.flatten (arguments.${attribute} or [ ])))
    ) attributeNames;

  runtimeOutputs = lib.concatMap (package: [ package ] ++ otherOutputs [ "out" "bin" "lib" ] package);
  developmentOutputs = lib.concatMap (otherOutputs [ "dev" ]);
  buildOutputs = packages: runtimeOutputs packages ++ developmentOutputs packages;

  # Returns the names of the Debian packages that the default phases need to unpack the sources and
  # apply the patches in the arguments of `mkDerivation`.
  unpackerNames =
    arguments:
    let
      nameOf = file: if lib.isAttrs file then file.name or "" else toString file;
      anyMatches = pattern: lib.any (file: builtins.match pattern (nameOf file) != null);
      runsDefault =
        phase: skipFlag:
        !(arguments ? buildCommand || arguments ? ${phase} || arguments.${skipFlag} or false == true);
      sources = lib.optionals (runsDefault "unpackPhase" "dontUnpack") (
        lib.flatten [ arguments.src or arguments.srcs or [ ] ]
      );
      patches = lib.optionals (runsDefault "patchPhase" "dontPatch") (lib.flatten (arguments.patches or [ ]));
    in
    lib.attrNames (
      lib.filterAttrs (_: isNeeded: isNeeded) {
        unzip = anyMatches ".*\\.zip" sources;
        zstd = anyMatches ".*\\.(tar\\.|t)zst" sources;
        lzip = anyMatches ".*\\.tar\\.lz" sources;
        xz-utils = anyMatches ".*\\.(tar\\.xz|txz|tar\\.lzma)" sources || anyMatches ".*\\.xz" patches;
        bzip2 = anyMatches ".*\\.(tar\\.bz2|tbz2?)" sources || anyMatches ".*\\.bz2" patches;
        patch = patches != [ ];
      }
    );
}
