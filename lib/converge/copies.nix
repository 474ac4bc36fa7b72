# Functions that copy a Puppet or Ansible project into the store, for `store converge`.
#
# Most of them return `{ path, names }`. `path` is the file's path in the store. `names` maps the store
# path of the copy to the user's own path for it, so that reports can show the user's paths.
lib: rec {
  # Returns one entry of `names`. The builtin `__shown` makes a path relative to the current directory,
  # if the path is inside it.
  displayName = copy: original: { ${builtins.unsafeDiscardStringContext copy} = __shown original; };
  mergeNames = lib.foldl' (names: copy: names // copy.names) { };

  # Copies one file. A value that is already in the store is used as it is.
  copyFile = file: {
    path = "${file}";
    names = lib.optionalAttrs (lib.isPath file) (displayName "${file}" file);
  };

  # Copies a directory without the files that Git ignores or that `filter` rejects.
  copyDirectory =
    filter: directory:
    if lib.isPath directory then
      rec {
        path = lib.cleanSourceWith {
          src = directory;
          inherit filter;
        };
        names = displayName path directory;
      }
    else
      copyFile directory;

  # Returns the store path of a copy of `top` that has only the files and directories in `paths`,
  # which are absolute paths as strings.
  copyOnly =
    top: paths:
    let
      ancestorsOf =
        path:
        if lib.stringLength path <= lib.stringLength (toString top) then
          [ ]
        else
          [ (dirOf path) ] ++ ancestorsOf (dirOf path);
      selected = lib.genAttrs paths (_: true);
      ancestors = lib.genAttrs (lib.concatMap ancestorsOf paths) (_: true);
      isInSelection = path: lib.any (candidate: selected ? ${candidate}) ([ path ] ++ ancestorsOf path);
    in
    lib.cleanSourceWith {
      src = top;
      filter = path: _: ancestors ? ${path} || isInSelection path;
    };

  # Finds `file` in `copy`, which is the store's copy of the directory `top`. The result also has the
  # `directory` that contains the file.
  findInCopy =
    top: copy: file:
    if !lib.isPath file then
      copyFile file // { directory = dirOf "${file}"; }
    else if !lib.hasPrefix "${toString top}/" (toString file) then
      throw "${toString file} is not within ${toString top}\nhint: set `ansible.folder` to a directory that has both the playbook and the inventory"
    else
      {
        directory = copy;
        path = copy + lib.removePrefix (toString top) (toString file);
        names = displayName copy top;
      };
}
