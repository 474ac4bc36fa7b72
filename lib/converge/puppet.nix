# Prepares a Puppet manifest for `store converge`. Returns the `packages` to install on the machine,
# and the `description` from which the Rust code in tools/converge starts Puppet.
{
  lib,
  pkgs,
  # The values of the options `puppet.*`; see options.nix.
  puppet,
}:
let
  inherit (import ./copies.nix lib)
    copyDirectory
    copyFile
    copyOnly
    findInCopy
    mergeNames
    ;

  # Puppet reads only the `.pp` files of a directory of manifests.
  isManifest =
    path: type:
    if type == "directory" then
      !lib.hasPrefix "." (baseNameOf path)
    else
      lib.hasSuffix ".pp" path || type == "symlink";
  manifest =
    if lib.isPath puppet.manifest && builtins.readFileType puppet.manifest == "directory" then
      copyDirectory isManifest puppet.manifest
    else
      copyFile puppet.manifest;

  manifestDirectory = dirOf puppet.manifest;
  defaultModulePaths = [
    (manifestDirectory + "/modules")
  ]
  ++ lib.optional (baseNameOf manifestDirectory == "manifests") (manifestDirectory + "/../modules");
  # A directory that happens to be called `modules` may hold other things than Puppet modules. So only
  # its entries that have one of these parts are copied.
  moduleParts = [
    "manifests"
    "lib"
    "files"
    "templates"
    "functions"
    "types"
    "facts.d"
    "metadata.json"
  ];
  isInModule =
    modulePath: path: _:
    dirOf path != toString modulePath
    || lib.any (part: builtins.pathExists (modulePath + "/${baseNameOf path}/${part}")) moduleParts;
  modules =
    if puppet.modules == [ ] && lib.isPath puppet.manifest then
      map (modulePath: copyDirectory (isInModule modulePath) modulePath) (
        lib.filter builtins.pathExists defaultModulePaths
      )
    else
      map (copyDirectory (_: _: true)) puppet.modules;

  hieraDirectory = dirOf puppet.hiera;
  # The builtin `__hieraFiles` lists a `hiera.yaml`, its data files, and the keys that decrypt the data.
  hiera = lib.optional (puppet.hiera != null) (
    findInCopy hieraDirectory (copyOnly hieraDirectory (__hieraFiles puppet.hiera)) puppet.hiera
  );
in
{
  # Debian's module packages install into /usr/share/puppet/modules.
  packages = [ pkgs.puppet-agent ] ++ lib.filter lib.isDerivation puppet.modules;
  description = {
    name = "Puppet";
    # Maps the store path of each copy to the user's own path, which reports show instead.
    names = mergeNames ([ manifest ] ++ modules ++ hiera);
    # tools/converge sets `$desk` to a scratch directory, and `$helper` to a Ruby script that keeps Puppet
    # running, so that resources can be applied one at a time.
    command =
      "exec ruby -r $helper /usr/bin/puppet apply --color=false --vardir=$desk/var --publicdir=$desk/public --ssldir=$desk/ssl --logdir=$desk/logs --rundir=$desk/run "
      + lib.escapeShellArgs (
        [
          "--modulepath=${lib.concatStringsSep ":" (map (copy: copy.path) modules ++ [ "/usr/share/puppet/modules" ])}"
        ]
        ++ map (copy: "--hiera_config=${copy.path}") hiera
        ++ [ manifest.path ]
      );
  };
}
