# Puppet or Ansible, if the spec names a script for one: its packages, and what
# tools/src/converge/script.rs is told of it.
{ lib, pkgs, config }:
let
  inherit (config) puppet ansible;

  # A file with all that is in a folder above it, and the user's name for that.
  within =
    top: file:
    let
      folder = lib.cleanSource top;
    in
    if !lib.isPath file then
      alone file // { folder = dirOf "${file}"; }
    else if !lib.hasPrefix "${toString top}/" (toString file) then
      throw "${toString file} is not within ${toString top}\nhint: set `ansible.folder` to a folder that has both the playbook and the inventory"
    else
      { inherit folder; path = folder + lib.removePrefix (toString top) (toString file); names = named folder top; };
  alone = file: { path = "${file}"; names = lib.optionalAttrs (lib.isPath file) (named "${file}" file); };
  folder = it: if lib.isPath it then rec { path = lib.cleanSource it; names = named path it; } else alone it;
  named = copy: path: { ${builtins.unsafeDiscardStringContext copy} = __shown path; };
  namesOf = lib.foldl' (all: it: all // it.names) { };

  manifest = alone puppet.manifest;
  beside = dirOf puppet.manifest;
  usual = [ (beside + "/modules") ] ++ lib.optional (baseNameOf beside == "manifests") (beside + "/../modules");
  modules = map folder (
    if puppet.modules == [ ] && lib.isPath puppet.manifest then lib.filter builtins.pathExists usual else puppet.modules
  );
  hiera = lib.optional (puppet.hiera != null) (within (dirOf puppet.hiera) puppet.hiera);

  own = dirOf ansible.playbook;
  isProject = baseNameOf own == "playbooks" || builtins.pathExists (dirOf own + "/ansible.cfg") && !builtins.pathExists (own + "/ansible.cfg");
  project = if ansible.folder != null then ansible.folder else if isProject then dirOf own else own;
  playbook = within project ansible.playbook;
  inventory = lib.optional (ansible.inventory != null) "--inventory=${(within project ansible.inventory).path}";
in
if puppet.manifest != null then
  {
    packages = [ pkgs.puppet-agent ];
    description = {
      name = "Puppet";
      names = namesOf ([ manifest ] ++ modules ++ hiera);
      command = "exec ruby -r $helper /usr/bin/puppet apply --color=false --vardir=$desk/var --publicdir=$desk/public --ssldir=$desk/ssl --logdir=$desk/logs --rundir=$desk/run " + lib.escapeShellArgs (
        [ "--modulepath=${lib.concatStringsSep ":" (map (it: it.path) modules ++ [ "/usr/share/puppet/modules" ])}" ]
        ++ map (it: "--hiera_config=${it.path}") hiera
        ++ [ manifest.path ]
      );
    };
  }
else if ansible.playbook != null then
  {
    packages = [ pkgs.ansible-core pkgs.python3-apt ];
    description = {
      name = "Ansible";
      inherit (playbook) names;
      command = toString [
        "cd ${lib.escapeShellArg playbook.folder} && host=${lib.escapeShellArg ansible.host} ANSIBLE_HOME=$desk/home ANSIBLE_LOCAL_TEMP=$desk/local ANSIBLE_REMOTE_TEMP=$desk/remote"
        "ANSIBLE_LOCALHOST_WARNING=0 ANSIBLE_INVENTORY_UNPARSED_WARNING=0 ANSIBLE_HOST_PATTERN_MISMATCH=ignore ANSIBLE_PIPELINING=1 ANSIBLE_NOCOLOR=1 ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3 ANSIBLE_CACHE_PLUGIN=memory ANSIBLE_GATHERING=implicit"
        "exec /usr/bin/python3 $helper --connection=local"
        (lib.escapeShellArgs (inventory ++ [ "--extra-vars=${builtins.toJSON (ansible.extraVars // { ansible_connection = "local"; })}" playbook.path ]))
      ];
    };
  }
else
  null
