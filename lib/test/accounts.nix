# The users and groups of a machine's manifest.
{ lib, config }:
let
  inherit (config.users) groups users;

  either = a: b: if a != null then a else b;
  debianName = group: if group == "wheel" && !groups ? wheel then "sudo" else group;
  isNormal = group: lib.any (user: user.isNormalUser && user.group == group) (lib.attrValues users);
in
{
  groups = lib.mapAttrsToList (name: it: { inherit name; inherit (it) gid members; system = !isNormal name; }) groups;
  users = lib.mapAttrsToList (name: it: {
    inherit name;
    inherit (it) uid group description home createHome;
    system = !it.isNormalUser;
    extraGroups = map debianName it.extraGroups;
    shell = if it.shell == null || lib.isString it.shell then it.shell else lib.getExe it.shell;
    password = either it.password it.initialPassword;
    hashedPassword = either it.hashedPassword it.initialHashedPassword;
  }) users;
}
