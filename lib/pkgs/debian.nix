# Functions that represent Debian packages, and file systems made from them, as derivations.
# These derivations hold only package names. When `store` realises them, it looks up the versions in
# the lock file, `store.lock`.
rec {
  # Creates a content-addressed derivation: identical outputs get the same store path.
  contentAddressed =
    attributes:
    derivation (
      {
        __contentAddressed = true;
        outputHashAlgo = "sha256";
        outputHashMode = "recursive";
      }
      // attributes
    );

  # Creates a derivation that `store` realises with its own code, instead of by running a program.
  builtin =
    builder: attributes:
    contentAddressed (
      attributes
      // {
        system = "builtin";
        builder = "builtin:${builder}";
      }
    );

  # Creates a small object that names Debian packages. Any build or machine that refers to the
  # object gets those packages installed. A root file system is a stack of layers. A group of
  # several packages is installed once, as a layer of its own, and the root file systems that need
  # the group share that layer.
  group =
    name: packages:
    builtin "debian-package" {
      name = "debian-${name}";
      inherit packages;
    };

  # Returns a set with the value `function name` for the name of each Debian package. The builtin
  # `__debianOffered` covers the packages on Debian's mirror, and `__debianWithdrawn` covers those that
  # the lock file pins and the mirror no longer has.
  forEachPackage = function: __debianOffered function // __debianWithdrawn function;

  packages = forEachPackage (
    name:
    group name [ name ]
    // {
      pname = name;
      version = __debianVersion name;
    }
  );

  # Creates a root file system. `contents` is a string of store paths, and every Debian package in the
  # closure of those paths is installed.
  root = name: contents: builtin "debian-root" { inherit name contents; };

  # Creates an apt repository with the packages that the string `contents` refers to, and their
  # dependencies. The string `beside` refers to everything that the same machine has or can install.
  # The user's own `.deb` files in `beside` may satisfy the dependencies of those in `contents`.
  aptRepository =
    contents: beside:
    builtin "debian-available" {
      name = "apt-repository";
      inherit contents beside;
    };

  # Unpacks the files of packages and of their dependencies, without running any installation
  # script. `only` is a space-separated list of prefixes. If it is set, only the packages whose
  # names start with one of the prefixes are unpacked.
  tree =
    {
      name,
      packages,
      only ? "",
    }:
    builtin "debian-tree" { inherit name packages only; };
}
