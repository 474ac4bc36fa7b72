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
      # The builtin `__repository` ignores its argument. It returns the top of the Git repository that
      # contains the user's Nix file, or that file's directory if there is no repository.
      directory = if src == null then __repository null else src;
    in
    {
      path = "${path}";
      sources = if lib.isPath directory then copySources directory else "${directory}";
      # Reports show file names relative to the repository, so `prefix` is the directory's path
      # within the repository, which the builtin `__inRepository` returns.
      prefix = if lib.isPath directory then __inRepository directory else ".";
    };
in
map describeObject config.coverage.objects
