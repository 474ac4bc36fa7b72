# Functions that turn a container image into a root file system. Each layer of the image becomes one
# derivation, so images share the layers that they have in common. builder/packages/src/image.rs has the
# code that realises these derivations.
let
  lib = import ../base;
  debian = import ./debian.nix;

  # Increase this when the builtins make other layers from the same input, so that stores do not keep the old ones.
  revision = 1;

  # Returns a list with the store path that keeps `store push` from uploading what is built from it, or an
  # empty list if `path` is null.
  markerInputs = path: lib.optional (path != null) (builtins.storePath path);
in
rec {
  inherit markerInputs;

  # Takes the `settings` of an image, and returns its environment variables as a set.
  variablesOf =
    settings:
    let
      parse =
        text:
        let
          name = lib.head (lib.splitString "=" text);
        in
        lib.nameValuePair name (lib.substring (lib.stringLength name + 1) (-1) text);
    in
    {
      PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    }
    # Of several entries with one name, `listToAttrs` takes the first, and Docker the last.
    // lib.listToAttrs (map parse (lib.reverseList (if settings.Env == null then [ ] else settings.Env)));

  # Works like `read`, for an image in which a build or `store run` runs a program. The result also has the
  # image's `variables`, and its root file system has the files that Docker would add for name lookups.
  forSandbox =
    where: from:
    let
      image = read where from;
    in
    image
    // {
      variables = variablesOf image.settings;
      root = addVolumes {
        parent = image.root;
        user = "root";
        private = [ ];
        volumes = [
          {
            path = "/etc/hosts";
            contents.text = "127.0.0.1 localhost\n::1 localhost\n";
          }
        ];
      };
    };

  # Reads the image `from`: a reference, the path of an archive or a layout, a derivation that creates one,
  # or `{ build = JSON; }` for a Compose service. `where` is the "FILE:LINE" for error messages.
  # Returns `root`, which is the top layer or "" if there is none, the image's `settings` in Docker's form, and
  # `testInputs`, which are the store paths that a test of the image has to depend on. A marker among them keeps the
  # test's results from being pushed, and the registry's JSON documents survive `store gc` as long as a result does.
  read =
    where: from:
    let
      isInStore = lib.isDerivation from || lib.isString from && builtins.hasContext from;
      # `builtins.path` builds the derivation, and returns a path that is known during the evaluation.
      source =
        if isInStore then
          builtins.path {
            path = "${from}";
            name = "image";
          }
        else
          from;
      asPath = value: /. + builtins.unsafeDiscardStringContext value;
      resolved = builtins.fromJSON (__image where (if isInStore then asPath source else source));
      inherit (resolved.image) layers repository settings;

      download =
        number: blob:
        derivation {
          name = "image-blob";
          system = "builtin";
          builder = "builtin:image-blob";
          inherit repository;
          inherit (blob) digest size;
          label = "layer ${toString number} of ${from}";
          outputHash = lib.removePrefix "sha256:" blob.digest;
          outputHashAlgo = "sha256";
        };
      addLayer =
        parent: layer:
        debian.builtin "image-layer" {
          name = "image-layer";
          inherit parent revision;
          inherit (layer) diffId;
          blob = lib.optionalString (layer.blob != null) (download layer.number layer.blob);
          private = markerInputs resolved.privateMarker;
        };
    in
    {
      inherit settings;
      testInputs = markerInputs resolved.privateMarker ++ map builtins.storePath resolved.image.documents;
      root = lib.foldl' addLayer "" (lib.imap1 (number: layer: layer // { inherit number; }) layers);
    };

  # Adds a layer with `volumes` to the root file system `parent`. builder/packages/src/image/volumes.rs
  # defines their form. The mounted files belong to `user`.
  addVolumes =
    {
      parent,
      volumes,
      user,
      private,
    }:
    debian.builtin "image-volumes" {
      name = "image-volumes";
      inherit parent private revision user;
      volumes = builtins.toJSON volumes;
    };

  # Statically linked programs that run in any image: bash, and BusyBox under all its names. Takes `pkgs`.
  tools =
    pkgs:
    let
      unpack =
        package:
        debian.tree {
          name = package;
          packages = package;
          only = package;
        };
    in
    pkgs.runCommand "image-tools"
      {
        bash = unpack "bash-static";
        busybox = unpack "busybox-static";
      }
      ''
        install -D "$bash/usr/bin/bash-static" "$out/bin/bash"
        install "$busybox/usr/bin/busybox" "$out/bin/busybox"
        for name in $("$out/bin/busybox" --list); do
          [ -e "$out/bin/$name" ] || ln -s busybox "$out/bin/$name"
        done
      '';
}
