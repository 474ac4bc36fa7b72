# Converts the option `coverage.objects` to the form that a machine's manifest has: each
# instrumented program, with a copy of the source files that a coverage report may show for it. The
# manifest is the JSON description of a machine; see manifest.nix.
{ lib, config }:
let
  isSourceFile = name: builtins.match "go\\.mod|.*\\.(go|rs|[ch](pp|xx)?|cc|hh|inc|inl|ipp|tcc)" name != null;
  # Cargo and other tools mark their build directories with CACHEDIR.TAG.
  isBuildDirectory = path: builtins.pathExists "${path}/CACHEDIR.TAG";
  copySources =
    src:
    lib.cleanSourceWith {
      inherit src;
      name = "sources";
      filter = path: type: if type == "directory" then !isBuildDirectory path else isSourceFile (baseNameOf path);
    };

  describeObject =
    { path, src }:
    let
      directory = if src == null then __repository null else src;
    in
    {
      path = "${path}";
      sources = if lib.isPath directory then copySources directory else "${directory}";
      # Reports show file names relative to the repository, so they need the directory's path in it.
      prefix = if lib.isPath directory then __inRepository directory else ".";
    };
in
map describeObject config.coverage.objects
