# Puppet or Ansible, if the spec names a script for one: its packages, and what
# tools/src/converge/script.rs is told of it.
{ lib, pkgs, config }:
let
  inherit (config) puppet ansible;

  # A copy of `top` that has only these files and folders.
  only =
    top: paths:
    let
      above = path: if lib.stringLength path <= lib.stringLength (toString top) then [ ] else [ (dirOf path) ] ++ above (dirOf path);
      chosen = lib.genAttrs paths (_: true);
      parents = lib.genAttrs (lib.concatMap above paths) (_: true);
    in
    lib.cleanSourceWith {
      src = top;
      filter = path: _: parents ? ${path} || lib.any (it: chosen ? ${it}) ([ path ] ++ above path);
    };

  # A file in `copy`, which is the store's copy of `top`, with the user's name for that folder.
  within =
    top: copy: file:
    if !lib.isPath file then
      alone file // { folder = dirOf "${file}"; }
    else if !lib.hasPrefix "${toString top}/" (toString file) then
      throw "${toString file} is not within ${toString top}\nhint: set `ansible.folder` to a folder that has both the playbook and the inventory"
    else
      { folder = copy; path = copy + lib.removePrefix (toString top) (toString file); names = named copy top; };
  alone = file: { path = "${file}"; names = lib.optionalAttrs (lib.isPath file) (named "${file}" file); };
  folder = filter: it: if lib.isPath it then rec { path = lib.cleanSourceWith { src = it; inherit filter; }; names = named path it; } else alone it;
  named = copy: path: { ${builtins.unsafeDiscardStringContext copy} = __shown path; };
  namesOf = lib.foldl' (all: it: all // it.names) { };

  # Puppet reads only the `.pp` files of a folder of manifests.
  isManifest = path: type: if type == "directory" then !lib.hasPrefix "." (baseNameOf path) else lib.hasSuffix ".pp" path || type == "symlink";
  manifest = if lib.isPath puppet.manifest && builtins.readFileType puppet.manifest == "directory" then folder isManifest puppet.manifest else alone puppet.manifest;

  # A folder that happens to be called `modules` may hold other things than Puppet's modules.
  moduleParts = [ "manifests" "lib" "files" "templates" "functions" "types" "facts.d" "metadata.json" ];
  isInModule = top: path: _: dirOf path != toString top || lib.any (part: builtins.pathExists (top + "/${baseNameOf path}/${part}")) moduleParts;
  beside = dirOf puppet.manifest;
  usual = [ (beside + "/modules") ] ++ lib.optional (baseNameOf beside == "manifests") (beside + "/../modules");
  modules =
    if puppet.modules == [ ] && lib.isPath puppet.manifest then
      map (top: folder (isInModule top) top) (lib.filter builtins.pathExists usual)
    else
      map (folder (_: _: true)) puppet.modules;
  hiera = lib.optional (puppet.hiera != null) (within (dirOf puppet.hiera) (only (dirOf puppet.hiera) (__hieraFiles puppet.hiera)) puppet.hiera);

  own = dirOf ansible.playbook;
  isProject = baseNameOf own == "playbooks" || builtins.pathExists (dirOf own + "/ansible.cfg") && !builtins.pathExists (own + "/ansible.cfg");
  project = if ansible.folder != null then ansible.folder else if isProject then dirOf own else own;
  used = __playbookFiles project ansible.playbook ansible.inventory (builtins.unsafeDiscardStringContext (builtins.toJSON ansible.extraVars));
  copy = if ansible.folder == null && lib.isPath ansible.playbook then only project used else lib.cleanSource project;
  playbook = within project copy ansible.playbook;
  inventory = lib.optional (ansible.inventory != null) "--inventory=${(within project copy ansible.inventory).path}";
in
if puppet.manifest != null then
  {
    # Debian's module packages install into /usr/share/puppet/modules.
    packages = [ pkgs.puppet-agent ] ++ lib.filter lib.isDerivation puppet.modules;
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
