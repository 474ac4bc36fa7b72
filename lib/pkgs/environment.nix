# Prepares the environment in which `store run` runs a command. tools/run/src/environment.rs reads the result.
{
  packages,
  # The container image to run the command in, or null for Debian.
  image,
  # The package with the kernel of a guest (a QEMU virtual machine), or null for the default kernel.
  kernel,
  # The host's file that is the command's program, or null.
  program,
}:
let
  debian = import ./debian.nix;
  images = import ./image.nix;
  pkgs = import ../. { };
  inherit (pkgs) lib;

  sandboxImage = images.forSandbox "--image" image;
  imageTools = images.tools pkgs;
  debianPackages = lib.filter (package: lib.hasPrefix "builtin:debian-" package.builder) (lib.flatten packages);
  imageVariables = lib.filterAttrs (name: value: name != "PATH" && !lib.hasInfix "\n" value) sandboxImage.variables;

  # A file with a line NAME=VALUE for each search path that a build with the packages would have.
  #
  # `__substitutesFor` returns the rebuilt packages that take the place of Debian dependencies for which
  # the user has selected a variant (such as `asan`) or a replacement. The scripts in setup/ define
  # `_searchPaths`, the names of the variables, and `_wrappers`, the directory of the compiler wrappers.
  # The file's last line makes it refer to every package, so that `debian.root` finds them in its closure.
  variables =
    pkgs.runCommand "environment"
      (
        { nativeBuildInputs = packages ++ pkgs.__substitutesFor (toString packages); }
        // lib.optionalAttrs (image != null) {
          imagePath = "${sandboxImage.variables.PATH}:${imageTools}/bin";
          imageLines = lib.concatLines (lib.mapAttrsToList (name: value: "${name}=${value}") imageVariables);
          imageInputs = sandboxImage.testInputs;
        }
      )
      ''
        PATH=''${PATH/"$_wrappers:"/}
        if [ -n "''${imagePath-}" ]; then PATH=''${PATH%/usr/sbin:/usr/bin}$imagePath; fi
        {
          printf %s "''${imageLines-}"
          for name in "''${_searchPaths[@]}"; do
            if [ -n "''${!name-}" ]; then echo "$name=''${!name}"; fi
          done
          echo "# $nativeBuildInputs ''${imageInputs-}"
        } >"$out"
      '';

  storedProgram = builtins.path {
    path = program;
    name = lib.sanitizeDerivationName (baseNameOf program);
  };

  network = pkgs.runTest {
    nodes.machine = {
      systemd.enable = false;
      virtualisation.backend = "qemu";
      environment.systemPackages = packages ++ lib.optional (image == null) pkgs.mount;
      # Programs that use eBPF, tracing or cgroups expect these file systems. A kernel may lack some of them.
      boot.postBootCommands = ''
        mkdir -p /work
        for entry in bpf:/sys/fs/bpf cgroup2:/sys/fs/cgroup debugfs:/sys/kernel/debug tracefs:/sys/kernel/tracing; do
          "''${_store_tools:-/usr/bin}/mount" -t "''${entry%%:*}" none "''${entry#*:}" || true
        done
      '';
      boot.kernelPackages = lib.mkIf (kernel != null) kernel;
      image = lib.mkIf (image != null) {
        from = image;
        entrypoint = [ ];
      };
    };
  };
in
assert
  image == null
  || debianPackages == [ ]
  || throw "${(lib.head debianPackages).pname or "a package"} is a Debian package, and the command runs in a container image";
{
  inherit variables;
  root = if image == null then debian.root "environment-root" "${variables}" else sandboxImage.root;
  # The directory with `bin/env`, if the root file system may have no such program.
  tools = if image == null then null else imageTools;
  program = if program == null then null else storedProgram;
  kernelFiles = if kernel == null then null else network.nodes.machine.boot.kernelPackages.files;
  # Realising this derivation runs the command in a guest; see tools/run/src/guest.rs.
  guest = debian.builtin "run-in-guest" {
    name = "run";
    testName = "run";
    visible = [ variables ] ++ lib.optional (program != null) storedProgram;
    inherit (network) accelerator bootImage globalTimeout harness machines qemu;
  };
}
