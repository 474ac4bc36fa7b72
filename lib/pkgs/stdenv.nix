# `mkDerivation`: a build in a Debian root, by the phases of setup.sh.
{ lib, debian }:
let
  setup = builtins.toFile "setup.sh" (builtins.readFile ./setup.sh);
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
    tools: describe:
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
      inputs =
        attribute:
        map (
          input:
          if lib.isString input && !lib.hasPrefix "/" input then
            throw "${lib.locate attribute given name}: ${attribute} takes packages, such as pkgs.${input}, not their names"
          else
            input
        ) (lib.filter (input: input != null) (lib.flatten (given.${attribute} or [ ])));

      attributes = removeAttrs given [ "env" "meta" "passthru" ];
      build = debian.floating (
        attributes
        // lib.mapAttrs (_: mendCrlf) (lib.filterAttrs (name: _: isScript name) attributes)
        // given.env or { }
        // lib.optionalAttrs (isFolder (given.src or null)) { src = lib.cleanSource given.src; }
        # A name that can stay does, since its position says where the package is written.
        // lib.optionalAttrs (given.name or null != storeName) { name = storeName; }
        // {
          system = "x86_64-linux";
          builder = "${debian.packages.bash}/bin/bash";
          args = [ setup ];
          buildInputs = inputs "buildInputs";
          __runtimeInputs = lib.optionals (!given ? outputHash) (inputs "buildInputs");
          nativeBuildInputs = inputs "nativeBuildInputs" ++ tools;
        }
      );

      overrideAttrs =
        change:
        mkDerivation tools (
          final:
          let
            old = lib.toFunction describe final;
            changes = lib.toFunction change old;
          in
          old // (if lib.isFunction changes then change final old else changes)
        );
      passthru = given.passthru or { };
      package = build // passthru // { inherit overrideAttrs passthru; meta = given.meta or { }; };
    in
    package;
in
{
  stdenv.mkDerivation = mkDerivation [ toolchain ];
  stdenvNoCC.mkDerivation = mkDerivation [ ];
}
