# The attribute `buildImage` of `mkDerivation`, which runs a build in a container image instead of in Debian.
# Returns the derivation's `defaults`, which the package's own attributes may replace, and its `overrides`.
{
  lib,
  # The static bash and BusyBox that `store` adds to every image.
  imageTools,
  # The arguments of `mkDerivation`, and all the packages that they list as inputs.
  arguments,
  inputs,
  # The "FILE:LINE: NAME" that starts an error message.
  where,
}:
let
  image = (import ./image.nix).forSandbox where arguments.buildImage;
  debianInputs = lib.filter (input: lib.hasPrefix "builtin:debian-" (input.builder or "")) inputs;
in
if debianInputs != [ ] then
  throw "${where}: ${(lib.head debianInputs).pname or (lib.head debianInputs).name} is a Debian package, and this build runs in a container image\nhint: use an image that has the package, or remove `buildImage`"
else if arguments.__structuredAttrs or false then
  throw "${where}: `buildImage` does not work with `__structuredAttrs`"
else
  {
    # The image's home directory is read-only in a build.
    defaults = removeAttrs image.variables [ "HOME" "PATH" ];
    overrides = {
      builder = "${imageTools}/bin/bash";
      __buildRootfs = image.root;
      __imagePath = "${image.variables.PATH}:${imageTools}/bin";
      __imageInputs = image.testInputs;
    };
  }
