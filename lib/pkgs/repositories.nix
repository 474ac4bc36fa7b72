# Returns the packages of apt repositories beyond Debian's. `declared` is the user's list of those
# repositories: the attribute `repositories` of a test, or of the argument of `import <store>`.
{ lib, debian }:
declared:
let
  knownAttributes = [
    "url"
    "suite"
    "components"
    "key"
    "trusted"
  ];

  # Turns a line in the format of sources.list(5) into a set with the attributes above.
  parseLine =
    line:
    let
      groups = builtins.match " *deb +(\\[([^]]*)] +)?([^ ]+) +([^ ]+)(.*)" (lib.removeSuffix "\n" line);
      # `match` drops the string context of a store path in the line. The empty substring restores it.
      group = index: lib.substring 0 0 line + toString (lib.elemAt groups index);
      words = text: lib.remove "" (lib.splitString " " text);
      options = words (group 1);
      keyOption = lib.findFirst (lib.hasPrefix "signed-by=") null options;
    in
    if groups == null then
      throw "repositories: a line is \"deb [OPTIONS] URL SUITE COMPONENTS\", not \"${line}\""
    else
      {
        url = group 2;
        suite = group 3;
        components = words (group 4);
        trusted = lib.elem "trusted=yes" options;
      }
      // lib.optionalAttrs (keyOption != null) { key = lib.removePrefix "signed-by=" keyOption; };

  # Checks a repository, fills in its defaults, and copies its local files into the store.
  normalise =
    repository:
    let
      locationOf = name: lib.locate name repository "repositories";
      unknown = lib.attrNames (removeAttrs repository knownAttributes);
      addToStore = name: path: "${builtins.path { inherit name path; }}";
      isLocal = !lib.isString repository.url || lib.hasPrefix "/" repository.url;
      suite = repository.suite or (if isLocal then "./" else "trixie");
    in
    if !lib.isAttrs repository || !repository ? url then
      throw "repositories: each entry is a line of sources.list, or a set with a url"
    else if unknown != [ ] then
      throw "${locationOf (lib.head unknown)}: a repository has no '${lib.head unknown}'${__didYouMean (lib.head unknown) knownAttributes}"
    else if !repository ? key && !repository.trusted or isLocal then
      throw "${locationOf "url"}: a repository needs its `key`\nhint: give the file of its signing key, or else `trusted = true`"
    else
      {
        inherit suite;
        url = if isLocal then addToStore "apt-repository" repository.url else repository.url;
        components = if lib.hasSuffix "/" suite then [ ] else repository.components or [ "main" ];
        key = if repository ? key then addToStore "apt-key" repository.key else null;
      };

  repositories = builtins.toJSON (
    map (entry: normalise (if lib.isString entry then parseLine entry else entry)) (lib.toList declared)
  );
in
rec {
  # Adding these attributes to a package's derivation makes the builder look for the package's
  # dependencies in the repositories too.
  attributes = lib.optionalAttrs (declared != [ ]) { inherit repositories; };

  # The builtin `__repositoryVersions` maps the name of each package in the repositories to its version.
  # Each derivation only names a package, which is installed in any build or machine that refers to it.
  packages = lib.mapAttrs (
    name: version:
    debian.builtin "debian-package" (
      attributes
      // {
        name = "debian-${name}";
        packages = [ name ];
      }
    )
    // {
      pname = name;
      inherit version;
    }
  ) (__repositoryVersions repositories);
}
