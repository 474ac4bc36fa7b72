# Converts a machine's `users.users` and `users.groups` to the form that its manifest has. The
# manifest is the JSON description of a machine that the Rust code which runs the test reads; see
# manifest.nix.
{ lib, config }:
let
  inherit (config.users) groups users;

  firstNonNull = first: second: if first != null then first else second;
  # The group that NixOS calls `wheel` is `sudo` on Debian.
  debianGroupName = group: if group == "wheel" && !groups ? wheel then "sudo" else group;
  isPrimaryGroupOfNormalUser =
    group: lib.any (user: user.isNormalUser && user.group == group) (lib.attrValues users);
in
{
  groups = lib.mapAttrsToList (name: group: {
    inherit name;
    inherit (group) gid members;
    system = !isPrimaryGroupOfNormalUser name;
  }) groups;
  users = lib.mapAttrsToList (name: user: {
    inherit name;
    inherit (user)
      uid
      group
      description
      home
      createHome
      ;
    system = !user.isNormalUser;
    extraGroups = map debianGroupName user.extraGroups;
    shell = if user.shell == null || lib.isString user.shell then user.shell else lib.getExe user.shell;
    password = firstNonNull user.password user.initialPassword;
    hashedPassword = firstNonNull user.hashedPassword user.initialHashedPassword;
  }) users;
}
