# `mkDerivation`: a build in a Debian root, by the phases in setup/.
# `vary` is given each package, and a twin that stays as it is when overridden. It returns what is
# to stand for them.
{ lib, debian, vary }:
let
  inputs = import ./inputs.nix lib;

  parts = lib.attrNames (removeAttrs (builtins.readDir ./setup) [ "main.sh" ]) ++ [ "main.sh" ];
  setup = builtins.toFile "setup.sh" (lib.concatMapStrings (part: builtins.readFile (./setup + "/${part}")) parts);
  toolchain = debian.group "toolchain" [
    "bzip2"
    "g++"
    "gcc"
    "libc6-dev"
    "make"
    "patch"
    "xz-utils"
  ];

  mendCrlf = import ../base/crlf.nix;
  isScript = name: builtins.match ".*Phase|(pre|post)[A-Z].*|buildCommand|text" name != null;
  isFolder = path: lib.isPath path && builtins.pathExists (toString path + "/");

  # `describe` is the attributes, or a function from the final attributes to them.
  mkDerivation =
    vary: tools: describe:
    let
      given = lib.fix (final: lib.toFunction describe (final // { finalPackage = package; }));
      name =
        given.name or (
          if given ? pname && given ? version then
            "${given.pname}-${given.version}"
          else
            throw "mkDerivation needs a 'name', or a 'pname' and a 'version'"
        );
      storeName = lib.sanitizeDerivationName name;
      isSet = attribute: !lib.elem (given.${attribute} or false) [ false null "" ];
      outputs = given.outputs or [ "out" ];

      listed = inputs.listed name given;
      propagated = listed [ "propagatedBuildInputs" ];
      runtime = listed [ "buildInputs" ] ++ propagated;
      native = listed (
        [ "nativeBuildInputs" ]
        ++ lib.optionals (isSet "doCheck") [ "checkInputs" "nativeCheckInputs" ]
        ++ lib.optionals (isSet "doInstallCheck") [ "installCheckInputs" "nativeInstallCheckInputs" ]
      );
      unpackers = map (name: debian.packages.${name}) (inputs.unpackers given);
      cleaned = source: if isFolder source then lib.cleanSourceWith { src = source; name = baseNameOf source; } else source;

      attributes = removeAttrs given [
        "env"
        "meta"
        "passthru"
        "checkInputs"
        "nativeCheckInputs"
        "installCheckInputs"
        "nativeInstallCheckInputs"
      ];
      build = debian.floating (
        attributes
        // lib.mapAttrs (_: mendCrlf) (lib.filterAttrs (name: _: isScript name) attributes)
        // (
          if isSet "__structuredAttrs" then
            { env = lib.mapAttrs (_: value: if lib.isPath value then "${value}" else toString value) (given.env or { }); __outputNames = outputs; }
          else
            given.env or { }
        )
        // lib.optionalAttrs (isFolder (given.src or null)) { src = lib.cleanSource given.src; }
        // lib.optionalAttrs (lib.isList (given.srcs or null)) { srcs = map cleaned given.srcs; }
        // lib.optionalAttrs (lib.any (input: input.regeneratesConfigure or false) native) { __autoreconf = true; }
        # A name that can stay does, since its position says where the package is written.
        // lib.optionalAttrs (given.name or null != storeName) { name = storeName; }
        // {
          system = "x86_64-linux";
          builder = "${debian.packages.bash}/bin/bash";
          args = [ setup ];
          buildInputs = inputs.toBuild (listed [ "buildInputs" ]);
          propagatedBuildInputs = inputs.toBuild propagated;
          propagatedNativeBuildInputs = inputs.toBuild (listed [ "propagatedNativeBuildInputs" ]);
          nativeBuildInputs = inputs.toBuild native ++ unpackers ++ tools;
          __runtimeInputs = lib.optionals (!given ? outputHash) (inputs.toRun runtime);
          __developmentInputs = inputs.toDevelop runtime;
        }
      );

      overrideAttrs =
        change:
        mkDerivation vary tools (
          final:
          let
            old = lib.toFunction describe final;
            changes = lib.toFunction change old;
          in
          old // (if lib.isFunction changes then change final old else changes)
        );
      passthru = given.passthru or { };
      shared = lib.genAttrs outputs output // passthru // { inherit overrideAttrs passthru; meta = given.meta or { }; };
      output =
        name:
        build.${name} // shared // { outputSpecified = true; overrideAttrs = change: (overrideAttrs change).${name}; };
      package = build // shared;
    in
    vary package (mkDerivation lib.const tools describe);
in
{
  stdenv.mkDerivation = mkDerivation vary [ toolchain ];
  stdenvNoCC.mkDerivation = mkDerivation vary [ ];
}
