# The kernels that the option `boot.kernelPackages` accepts, and functions that build modules for them.
{
  lib,
  pkgs,
  debian,
}:
let
  cloudKernel = "linux-image-cloud-amd64";

  # Unpacks the files of a kernel's package, without installing the package. The three cases are a
  # package of Debian itself, any other `.deb` (local, rebuilt or from another apt repository), and an
  # ordinary derivation. Dependencies are unpacked too, but `only` limits the unpacking to the packages
  # whose names start with one of its words.
  filesOf =
    kernel:
    if kernel.builder or "" == "builtin:debian-package" && !kernel ? repositories then
      debian.tree {
        name = "linux";
        inherit (kernel) packages;
        only = "linux-";
      }
    else if lib.hasPrefix "builtin:debian-" (kernel.builder or "") then
      debian.builtin "debian-tree" {
        name = "linux";
        packages = "";
        only = "linux-";
        contents = kernel;
      }
    else
      kernel;

  # kmod is taken from the dependencies of the default kernel, which the user's lock file
  # `store.lock` already pins. So using kmod adds no entry to that file.
  kmod = debian.tree {
    name = "kmod";
    packages = [ cloudKernel ];
    only = "kmod libkmod";
  };
in
rec {
  # Debian's cloud kernel, which a test's machines boot by default.
  linuxPackages = linuxPackagesFor debian.packages.${cloudKernel};
  # Debian's generic kernel, which has more drivers. A test's machines with a screen boot it by default.
  linuxPackages_generic = linuxPackagesFor debian.packages.linux-image-amd64;

  # Takes the package of a kernel, and returns a value for the option [`boot.kernelPackages`](../guides/machines.md#kernels-and-modules).
  linuxPackagesFor = kernel: rec {
    inherit kernel;
    files = filesOf kernel;

    headers =
      pkgs.debian.${lib.replaceStrings [ "linux-image-" ] [ "linux-headers-" ] (kernel.pname or "")}
        or (throw "buildModule: this kernel is not Debian's; give `headers`, a package with its build directory at lib/modules/*/build");

    # Works like `mkDerivation`, but builds the kernel modules in `src` with Kbuild.
    buildModule =
      attributes:
      pkgs.mkDerivation (
        {
          buildPhase = ''
            runHook preBuild
            make -j"$NIX_BUILD_CORES" -C "$headers"/lib/modules/*/build M="$PWD" $makeFlags modules
            runHook postBuild
          '';
          installPhase = ''
            runHook preInstall
            find . -name '*.ko' -exec install -D -m 644 -t "$out/lib/modules/extra" {} +
            runHook postInstall
          '';
          headers = attributes.headers or headers;
        }
        // attributes
      );

    # Combines the kernel's own modules with those in `packages`, indexes them with depmod, and adds
    # kmod's programs, such as modprobe.
    modulesWith =
      packages:
      pkgs.runCommand "kernel-modules" { inherit files kmod packages; } ''
        shopt -s nullglob
        mkdir -p "$out/sbin"
        for program in depmod insmod lsmod modinfo modprobe rmmod; do
          ln -s "$kmod/usr/bin/kmod" "$out/sbin/$program"
        done
        for folder in "$files"/{usr/,}lib/modules/*; do
          version=''${folder##*/} own=$out/lib/modules/''${folder##*/}
          mkdir -p "$own"
          ln -s "$folder"/{kernel,modules.order,modules.builtin,modules.builtin.modinfo} "$own"
          for package in $packages; do
            mapfile -d "" found < <(find "$package" -type f -regex '.*\.ko\(\.[a-z]+\)?' -print0)
            if ((''${#found[@]} == 0)); then
              echo "boot.extraModulePackages: $package has no module" >&2
              exit 1
            fi
            for module in "''${found[@]}"; do
              magic=$("$out/sbin/modinfo" --field vermagic "$module")
              if [ "''${magic%% *}" != "$version" ]; then
                echo "boot.extraModulePackages: $module is for Linux ''${magic%% *}, not $version" >&2
                exit 1
              fi
              mkdir -p "$own/updates"
              ln -s "$module" "$own/updates"
            done
          done
          "$out/sbin/depmod" --basedir "$out" "$version"
          break
        done
      '';
  };
}
