# `pkgs.localDeb`: a `.deb` file, a folder or derivation that holds some, or a list of those.
{ lib, debian, attributes }:
given:
let
  # Debian's versions have characters that a store path cannot.
  nameOf = source: lib.sanitizeDerivationName (source.name or (baseNameOf source));
  stored =
    source:
    if lib.isPath source then
      builtins.path { path = source; name = nameOf source; }
    else if lib.isDerivation source || lib.isString source && builtins.hasContext source then
      source
    else
      throw "localDeb takes paths, such as ./mine.deb, and derivations, not ${
        if lib.isString source then "the string \"${source}\"" else "a value of the type ${builtins.typeOf source}"
      }";

  sources = lib.flatten given;
  debs = map stored sources;
  name = "local-${lib.removeSuffix ".deb" (nameOf (lib.head sources))}";
in
if sources == [ ] then
  throw "localDeb needs at least one package"
else
  builtins.seq (lib.head debs) (
    debian.builtin "debian-local" (attributes // { inherit name debs; })
    // {
      # As a replacement, it also takes the place of a package that is only depended on.
      withPackages = packages: debian.builtin "debian-rebuilt" { inherit name debs packages; };
    }
  )
