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
      # ../variants calls this if the user's setting `replacements` swaps a Debian package for this
      # package. The `.deb` files of the names in `packages` are always installed. Each other `.deb`
      # file is installed only where Debian's package of the same name is needed, as a dependency
      # for example.
      withPackages = packages: debian.builtin "debian-rebuilt" { inherit name debs packages; };
    }
  )
