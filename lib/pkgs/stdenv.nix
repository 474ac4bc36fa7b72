# `stdenv.mkDerivation`, which builds a package in a Debian root file system, with the phases of nixpkgs.
# The bash scripts in setup/ implement the phases.
{
  lib,
  debian,
  # `applyVariants package plainPackage` returns what to use in place of a package: a variant of it
  # (another build, such as with coverage counters), a replacement that the user has named, or the
  # package itself. The two arguments are the same derivation, but overriding `plainPackage` does
  # not apply variants again.
  applyVariants,
  # The static bash and BusyBox for a build that runs in a container image; see image.nix.
  imageTools,
}:
let
  inputs = import ./inputs.nix lib;
  repairCrlf = import ../base/crlf.nix;

  # main.sh comes last, because it runs the functions that the other files define.
  setupFiles = lib.attrNames (removeAttrs (builtins.readDir ./setup) [ "main.sh" ]) ++ [ "main.sh" ];
  setup = builtins.toFile "setup.sh" (
    lib.concatMapStrings (file: builtins.readFile (./setup + "/${file}")) setupFiles
  );
  # A build that has a `debian.group` among its inputs gets the listed Debian packages installed.
  toolchain = debian.group "toolchain" [
    "bzip2"
    "g++"
    "gcc"
    "libc6-dev"
    "make"
    "patch"
    "xz-utils"
  ];

  isScript = name: builtins.match ".*Phase|(pre|post)[A-Z].*|buildCommand|text" name != null;
  isDirectory = path: lib.isPath path && builtins.pathExists (toString path + "/");

  # `recipe` is what the user passes to `mkDerivation`: a set, or a function from the final set to a set.
  # `tools` are added to `nativeBuildInputs`. Passing `lib.const` as `applyVariants` applies no variant.
  mkDerivation =
    applyVariants: tools: recipe:
    let
      arguments = lib.fix (final: lib.toFunction recipe (final // { finalPackage = package; }));
      name =
        arguments.name or (
          if arguments ? pname && arguments ? version then
            "${arguments.pname}-${arguments.version}"
          else
            throw "mkDerivation needs a 'name', or a 'pname' and a 'version'"
        );
      storeName = lib.sanitizeDerivationName name;
      isEnabled =
        attribute:
        !lib.elem (arguments.${attribute} or false) [
          false
          null
          ""
        ];
      outputs = arguments.outputs or [ "out" ];

      listedIn = inputs.listedIn name arguments;
      propagatedInputs = listedIn [ "propagatedBuildInputs" ];
      runtimeInputs = listedIn [ "buildInputs" ] ++ propagatedInputs;
      nativeInputs = listedIn (
        [ "nativeBuildInputs" ]
        ++ lib.optionals (isEnabled "doCheck") [
          "checkInputs"
          "nativeCheckInputs"
        ]
        ++ lib.optionals (isEnabled "doInstallCheck") [
          "installCheckInputs"
          "nativeInstallCheckInputs"
        ]
      );
      unpackers = map (name: debian.packages.${name}) (inputs.unpackerNames arguments);
      cleanIfDirectory =
        source:
        if isDirectory source then
          lib.cleanSourceWith {
            src = source;
            name = baseNameOf source;
          }
        else
          source;

      # The derivation gets all other arguments, and the build sees them as shell variables.
      passedOn = removeAttrs arguments [
        "__source"
        "buildImage"
        "env"
        "meta"
        "passthru"
        "checkInputs"
        "nativeCheckInputs"
        "installCheckInputs"
        "nativeInstallCheckInputs"
      ];
      environment =
        if isEnabled "__structuredAttrs" then
          {
            env = lib.mapAttrs (_: value: if lib.isPath value then "${value}" else toString value) (arguments.env or { });
            __outputNames = outputs;
          }
        else
          arguments.env or { };
      hasImage = arguments.buildImage or null != null;
      imageAttributes = import ./build-image.nix {
        inherit lib imageTools arguments;
        where = "${lib.locate "buildImage" arguments "buildImage"}: ${name}";
        inputs = nativeInputs ++ runtimeInputs;
      };
      build = debian.contentAddressed (
        lib.optionalAttrs hasImage imageAttributes.defaults
        // passedOn
        // lib.mapAttrs (_: repairCrlf) (lib.filterAttrs (name: _: isScript name) passedOn)
        // environment
        // lib.optionalAttrs (isDirectory (arguments.src or null)) { src = lib.cleanSource arguments.src; }
        # The functions in projects/ make their own copy of `src`, which lacks the files that hold credentials.
        // lib.optionalAttrs (arguments ? __source) { src = arguments.__source; }
        // lib.optionalAttrs (lib.isList (arguments.srcs or null)) { srcs = map cleanIfDirectory arguments.srcs; }
        // lib.optionalAttrs (lib.any (input: input.regeneratesConfigure or false) nativeInputs) {
          __autoreconf = true;
        }
        # A valid `name` is left in place, because error messages use that attribute's position in the user's file.
        // lib.optionalAttrs (arguments.name or null != storeName) { name = storeName; }
        // {
          system = "x86_64-linux";
          builder = "${debian.packages.bash}/bin/bash";
          args = [ setup ];
          buildInputs = inputs.buildOutputs (listedIn [ "buildInputs" ]);
          propagatedBuildInputs = inputs.buildOutputs propagatedInputs;
          propagatedNativeBuildInputs = inputs.buildOutputs (listedIn [ "propagatedNativeBuildInputs" ]);
          nativeBuildInputs = inputs.buildOutputs nativeInputs ++ lib.optionals (!hasImage) (unpackers ++ tools);
          # The outputs get references to these inputs, even if no file mentions them. The exception is
          # an output with a fixed hash, which may not refer to other store objects.
          __runtimeInputs = lib.optionals (!arguments ? outputHash) (inputs.runtimeOutputs runtimeInputs);
          # The inputs' `dev` outputs. They are propagated if the package installs headers, or files for
          # pkg-config or CMake.
          __developmentInputs = inputs.developmentOutputs runtimeInputs;
        }
        // lib.optionalAttrs hasImage imageAttributes.overrides
      );

      # As in nixpkgs, `override` is a set, a function `old: changes`, or a function `final: old: changes`.
      overrideAttrs =
        override:
        mkDerivation applyVariants tools (
          final:
          let
            old = lib.toFunction recipe final;
            changes = lib.toFunction override old;
          in
          old // (if lib.isFunction changes then override final old else changes)
        );
      passthru = arguments.passthru or { };
      commonToOutputs =
        lib.genAttrs outputs selectOutput
        // passthru
        // {
          inherit overrideAttrs passthru;
          meta = arguments.meta or { };
        };
      selectOutput =
        name:
        build.${name}
        // commonToOutputs
        // {
          outputSpecified = true;
          overrideAttrs = override: (overrideAttrs override).${name};
        };
      package = build // commonToOutputs;
    in
    applyVariants package (mkDerivation lib.const tools recipe);
in
{
  stdenv.mkDerivation = mkDerivation applyVariants [ toolchain ];
  stdenvNoCC.mkDerivation = mkDerivation applyVariants [ ];
}
