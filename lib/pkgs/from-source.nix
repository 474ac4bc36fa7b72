# `pkgs.fromSource`: a Debian package, built again from its source package.
{ lib, debian, mkDerivation }:
let
  download =
    file:
    derivation {
      name = lib.sanitizeDerivationName (baseNameOf file.file);
      system = "builtin";
      builder = "builtin:debian-download";
      inherit (file) file size;
      outputHash = file.sha256;
      outputHashAlgo = "sha256";
    };

  buildOf =
    source: given:
    let
      all = given.buildAll or source.isIndependent;
      place = file: "cp ${download file} ${lib.escapeShellArg (baseNameOf file.file)}";
    in
    mkDerivation (
      {
        pname = source.name;
        inherit (source) version;
        unpackPhase = ''
          ${lib.concatLines (map place source.files)}
          dpkg-source --no-check --no-copy --extract ./*.dsc source
          cd source
          runHook postUnpack
        '';
        dontConfigure = true;
        buildPhase = ''
          runHook preBuild
          export DEB_BUILD_OPTIONS="nocheck noautodbgsym''${__variants:+ nostrip} ''${DEB_BUILD_OPTIONS-}"
          export DEB_BUILD_PROFILES="nocheck ''${DEB_BUILD_PROFILES-}" DPKG_GENSYMBOLS_CHECK_LEVEL=0
          export DEB_{C,CXX}FLAGS_APPEND="''${NIX_CFLAGS_COMPILE-}" DPKG_DEB_COMPRESSOR_{TYPE=zstd,LEVEL=3}
          # Debian's rules know nothing of our variables, and want no path into the store.
          env -u CC -u CXX -u name -u out -u pname -u system -u version -u patches -u SOURCE_DATE_EPOCH \
            PATH="''${PATH/"$_wrappers:"/}" HOME="$NIX_BUILD_TOP" \
            dpkg-buildpackage --build=${if all then "binary" else "any"} --no-sign --no-check-builddeps --jobs="$NIX_BUILD_CORES"
          runHook postBuild
        '';
        installPhase = ''install -Dm644 -t "$out" ../*.deb'';
      }
      // removeAttrs given [ "name" "buildAll" ]
      // {
        nativeBuildInputs = given.nativeBuildInputs or [ ] ++ [
          (debian.group "${source.name}-build-depends" (source.buildDepends ++ lib.optionals all source.buildDependsIndep))
        ];
      }
    );

  # Whatever refers to it gets `packages` installed, and those of `build` wherever Debian's would be.
  # Of two for one package, a fallback gives way.
  wrap =
    vary: describe:
    let
      inherit (describe) build packages;
      again = vary: changes: wrap vary (describe // changes);
      package =
        debian.builtin "debian-rebuilt" {
          name = "rebuilt-${build.pname}";
          debs = build;
          inherit (describe) packages isFallback;
          runtimeInputs = build.__runtimeInputs;
        }
        // {
          inherit build;
          inherit (build) version;
          pname = lib.head (packages ++ [ build.pname ]);
          __variants = build.__variants or "";
          overrideAttrs = change: again vary { build = build.overrideAttrs change; };
          withPackages = packages: again lib.const { inherit packages; };
          asFallback = again lib.const { isFallback = true; };
        };
    in
    vary package (again lib.const { });
in
# `vary` is as for `mkDerivation`.
vary: written:
let
  given = if lib.isString written then { name = written; } else if lib.isDerivation written then { name = written.pname; } else written;
in
if !lib.isString (given.name or null) then
  throw "fromSource takes the name of a Debian package, or a set such as { name = \"nginx\"; patches = [ ./fix.patch ]; }"
else
  wrap vary {
    build = buildOf (__debianSource given.name) given;
    packages = lib.optional (debian.packages ? ${given.name}) given.name;
    isFallback = false;
  }
