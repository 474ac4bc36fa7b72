# Further apt repositories, and their packages.
{ lib, debian }:
given:
let
  keys = [ "url" "suite" "components" "key" "trusted" ];

  # A line as sources.list has it.
  parse =
    line:
    let
      found = builtins.match " *deb +(\\[([^]]*)] +)?([^ ]+) +([^ ]+)(.*)" (lib.removeSuffix "\n" line);
      part = n: lib.substring 0 0 line + toString (lib.elemAt found n);
      words = n: lib.filter (word: word != "") (lib.splitString " " (part n));
      key = lib.findFirst (lib.hasPrefix "signed-by=") null (words 1);
    in
    if found == null then
      throw "repositories: a line is \"deb [OPTIONS] URL SUITE COMPONENTS\", not \"${line}\""
    else
      {
        url = part 2;
        suite = part 3;
        components = words 4;
        trusted = lib.elem "trusted=yes" (words 1);
      }
      // lib.optionalAttrs (key != null) { key = lib.removePrefix "signed-by=" key; };

  check =
    it:
    let
      where = name: lib.locate name it "repositories";
      unknown = lib.attrNames (removeAttrs it keys);
      stored = name: path: "${builtins.path { inherit name path; }}";
      isFolder = !lib.isString it.url || lib.hasPrefix "/" it.url;
      suite = it.suite or (if isFolder then "./" else "trixie");
    in
    if !lib.isAttrs it || !it ? url then
      throw "repositories: each is a line of sources.list, or a set with a url"
    else if unknown != [ ] then
      throw "${where (lib.head unknown)}: a repository has no '${lib.head unknown}'${__didYouMean (lib.head unknown) keys}"
    else if !it ? key && !it.trusted or isFolder then
      throw "${where "url"}: a repository needs its `key`\nhint: give the file of its signing key, or else `trusted = true`"
    else
      {
        inherit suite;
        url = if isFolder then stored "apt-repository" it.url else it.url;
        components = if lib.hasSuffix "/" suite then [ ] else it.components or [ "main" ];
        key = if it ? key then stored "apt-key" it.key else null;
      };

  repositories = builtins.toJSON (map (it: check (if lib.isString it then parse it else it)) (lib.toList given));
in
rec {
  # What has a package's dependencies be looked for in them too.
  attributes = lib.optionalAttrs (given != [ ]) { inherit repositories; };

  packages = lib.mapAttrs (
    name: version:
    debian.builtin "debian-package" (attributes // { name = "debian-${name}"; packages = [ name ]; })
    // {
      pname = name;
      inherit version;
    }
  ) (__repositoryVersions repositories);
}
