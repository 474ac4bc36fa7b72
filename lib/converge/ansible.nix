# Prepares an Ansible playbook for `store converge`. Returns the `packages` to install on the
# machine, and the `description` from which the Rust code in tools/converge starts Ansible.
#
# The primitives whose names start with `__` are defined in eval/host.
{
  lib,
  pkgs,
  ansible,
}:
let
  inherit (import ./copies.nix lib) copyOnly findInCopy;

  playbookDirectory = dirOf ansible.playbook;
  hasConfig = directory: builtins.pathExists (directory + "/ansible.cfg");
  isInSubdirectory =
    baseNameOf playbookDirectory == "playbooks"
    || hasConfig (dirOf playbookDirectory) && !hasConfig playbookDirectory;
  project =
    if ansible.folder != null then
      ansible.folder
    else if isInSubdirectory then
      dirOf playbookDirectory
    else
      playbookDirectory;

  # The directory `project` may be the user's whole home directory, so by default only the files that
  # the playbook uses are copied into the store.
  usedFiles = __playbookFiles project ansible.playbook ansible.inventory (
    builtins.unsafeDiscardStringContext (builtins.toJSON ansible.extraVars)
  );
  copy =
    if ansible.folder == null && lib.isPath ansible.playbook then
      copyOnly project usedFiles
    else
      lib.cleanSource project;
  playbook = findInCopy project copy ansible.playbook;

  # tools/converge sets `$desk` to a scratch directory, and `$helper` to its script that starts Ansible
  # once and then runs single tasks on request.
  variables = [
    "host=${lib.escapeShellArg ansible.host}"
    "ANSIBLE_HOME=$desk/home"
    "ANSIBLE_LOCAL_TEMP=$desk/local"
    "ANSIBLE_REMOTE_TEMP=$desk/remote"
    "ANSIBLE_LOCALHOST_WARNING=0"
    "ANSIBLE_INVENTORY_UNPARSED_WARNING=0"
    "ANSIBLE_HOST_PATTERN_MISMATCH=ignore"
    "ANSIBLE_PIPELINING=1"
    "ANSIBLE_NOCOLOR=1"
    "ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3"
    "ANSIBLE_CACHE_PLUGIN=memory"
    "ANSIBLE_GATHERING=implicit"
  ];
  arguments =
    lib.optional (ansible.inventory != null) "--inventory=${(findInCopy project copy ansible.inventory).path}"
    ++ [
      "--extra-vars=${builtins.toJSON (ansible.extraVars // { ansible_connection = "local"; })}"
      playbook.path
    ];
in
{
  packages = [
    pkgs.ansible-core
    pkgs.python3-apt
  ];
  description = {
    name = "Ansible";
    # Maps store paths to the user's own paths, for reports.
    inherit (playbook) names;
    command = "cd ${lib.escapeShellArg playbook.directory} && ${toString variables} exec /usr/bin/python3 $helper --connection=local ${lib.escapeShellArgs arguments}";
  };
}
