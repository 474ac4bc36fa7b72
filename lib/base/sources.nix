# Folders as sources.
lib: rec {
  # A folder without `.git`, `result` links, `store.lock` and what Git ignores. Its name is fixed, so
  # that every checkout gives the same path.
  cleanSource = src: cleanSourceWith { inherit src; };

  # The same under another name, and without what `filter` refuses.
  cleanSourceWith =
    {
      src,
      name ? "source",
      filter ? _: _: true,
    }:
    let
      git = __newGitFilter null;
      keep =
        path: type:
        let
          name = baseNameOf path;
        in
        !(
          name == ".git"
          || name == "store.lock"
          || type == "symlink" && builtins.match "result(-.*)?" name != null
          || __gitIgnores git path
        )
        && filter path type;
    in
    builtins.path {
      name = lib.sanitizeDerivationName name;
      path = src;
      filter = keep;
    };
}
