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
in
if sources == [ ] then
  throw "localDeb needs at least one package"
else
  builtins.seq (lib.head debs) (
    debian.builtin "debian-local" (
      attributes // { name = "local-${lib.removeSuffix ".deb" (nameOf (lib.head sources))}"; inherit debs; }
    )
  )
