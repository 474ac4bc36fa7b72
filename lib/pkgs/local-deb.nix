# `pkgs.localDeb`, which makes a package of the user's own `.deb` files. It takes a `.deb` file, a
# directory or derivation that holds such files, or a list of those.
{
  lib,
  debian,
  # These let the builder find dependencies in additional apt repositories; see repositories.nix.
  repositoryAttributes,
}:
argument:
let
  # The file's name has Debian's version in it, which may have characters that a store path cannot have.
  nameOf = source: lib.sanitizeDerivationName (source.name or (baseNameOf source));
  addToStore =
    source:
    if lib.isPath source then
      builtins.path {
        path = source;
        name = nameOf source;
      }
    else if lib.isDerivation source || lib.isString source && builtins.hasContext source then
      source
    else
      throw "localDeb takes paths, such as ./mine.deb, and derivations, not ${
        if lib.isString source then "the string \"${source}\"" else "a value of the type ${builtins.typeOf source}"
      }";

  sources = lib.flatten argument;
  debs = map addToStore sources;
  name = "local-${lib.removeSuffix ".deb" (nameOf (lib.head sources))}";
in
if sources == [ ] then
  throw "localDeb needs at least one package"
else
  builtins.seq (lib.head debs) (
    debian.builtin "debian-local" (repositoryAttributes // { inherit name debs; })
    // {
      # If the user lists this package under `replacements`, ../variants calls `withPackages`. The
      # result also takes the place of a Debian package that is installed only as a dependency of
      # another.
      withPackages = packages: debian.builtin "debian-rebuilt" { inherit name debs packages; };
    }
  )
