# Debian's packages as derivations. The builder resolves them through the lock.
rec {
  # A content-addressed derivation, so that the same bytes have the same path.
  floating =
    attributes:
    derivation (
      {
        __contentAddressed = true;
        outputHashAlgo = "sha256";
        outputHashMode = "recursive";
      }
      // attributes
    );

  # One that `store` itself realises.
  builtin =
    builder: attributes:
    floating (
      attributes
      // {
        system = "builtin";
        builder = "builtin:${builder}";
      }
    );

  # Whatever refers to this gets the packages installed. Several named at once get a layer of their
  # own, which roots share.
  group =
    name: packages:
    builtin "debian-package" {
      name = "debian-${name}";
      inherit packages;
    };

  # A set with `f name` for each package of the mirror or the lock.
  forEachPackage = f: __debianOffered f // __debianWithdrawn f;

  packages = forEachPackage (
    name:
    group name [ name ]
    // {
      pname = name;
      version = __debianVersion name;
    }
  );

  # The root that has the packages which the closure of `contents`, a string, refers to.
  root = name: contents: builtin "debian-root" { inherit name contents; };

  # An apt repository of what `contents` refers to, with its dependencies. Those that are the user's
  # own may be among what `beside` refers to.
  available = contents: beside: builtin "debian-available" { name = "apt-repository"; inherit contents beside; };

  # The bare files of packages and of their dependencies, as far as their names start with a word of
  # `only`.
  tree =
    {
      name,
      packages,
      only ? "",
    }:
    builtin "debian-tree" { inherit name packages only; };
}
