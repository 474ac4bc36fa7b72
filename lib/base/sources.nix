# Functions that copy a directory into the store as the source of a build.
lib: rec {
  # Copies a directory without `.git`, `result` links, `store.lock` and the files that Git ignores.
  # The copy is always called `source`, so that every checkout gives the same store path.
  cleanSource = src: cleanSourceWith { inherit src; };

  # Works like `cleanSource`, but names the copy `name`, and also leaves out each file for which
  # `filter path type` is false.
  cleanSourceWith =
    {
      src,
      name ? "source",
      filter ? _: _: true,
    }:
    let
      # This builtin ignores its argument. It returns a handle to the state that `__gitIgnores` keeps for one copy.
      gitFilter = __newGitFilter null;
      isExcluded =
        path: type:
        let
          fileName = baseNameOf path;
        in
        fileName == ".git"
        || fileName == "store.lock"
        || type == "symlink" && builtins.match "result(-.*)?" fileName != null
        || __gitIgnores gitFilter path;
    in
    builtins.path {
      name = lib.sanitizeDerivationName name;
      path = src;
      filter = path: type: !isExcluded path type && filter path type;
    };
}
