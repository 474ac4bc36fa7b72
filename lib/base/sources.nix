# Folders as sources.
lib: {
  # A folder without `.git`, `result` links, `store.lock` and what Git ignores. Its name is fixed, so
  # that every checkout gives the same path.
  cleanSource =
    folder:
    let
      ignored = lib.genAttrs (__gitIgnored folder) (_: true);
      keep =
        path: type:
        let
          name = baseNameOf path;
        in
        !(
          name == ".git"
          || name == "store.lock"
          || type == "symlink" && builtins.match "result(-.*)?" name != null
          || ignored ? ${path}
        );
    in
    builtins.path {
      name = "source";
      path = folder;
      filter = keep;
    };
}
