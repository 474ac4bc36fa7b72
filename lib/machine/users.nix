# Users and groups, beside those that packages make.
{ config, lib, options, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) derived flag list matching optional record set;

  field = matching "a line without a colon" "[^:\n]*";
  user = { config, ... }: {
    options = {
      isNormalUser = flag false "Gives it an ID from 1000, a home in `/home`, and bash.";
      isSystemUser = flag false "Gives it an ID below 1000, and no login. That is also the default.";
      uid = optional types.ints.u32 "By default, a free one.";
      group = optional types.str "It is created if need be. By default, one with the user's name.";
      extraGroups = list types.str "Its other groups. `wheel` is Debian's `sudo`.";
      description = optional field "Its full name.";
      home = optional field "Its home folder.";
      createHome = derived "`isNormalUser`" (flag config.isNormalUser "Whether to create that.");
      shell = optional (types.either field types.package) "A path, or a package such as `pkgs.zsh`.";
      password = optional types.str "In plain text, which whoever can read the store can read.";
      initialPassword = optional types.str "The same.";
      hashedPassword = optional field "As crypt(3) gives it.";
      initialHashedPassword = optional field "The same.";
      linger = flag false "Whether its own systemd runs from the boot on.";
      openssh.authorizedKeys.keys = list types.str "Public keys with which it may log in.";
      openssh.authorizedKeys.keyFiles = list types.path "Files of such keys.";
    };
  };
  group = record {
    gid = optional types.ints.u32 "By default, a free one.";
    members = list types.str "Users who have it as a further group.";
  };

  isName = name: builtins.match "[[:alpha:]_][[:alnum:]_.-]{0,31}\\$?" name != null;
  named = what: name: {
    inherit (options.users.${what}) where;
    assertion = isName name;
    message = "users.${what} has '${name}'; a name is up to 32 letters, digits, '_', '.' and '-', and starts with a letter or '_'";
  };
  lingering = lib.attrNames (lib.filterAttrs (_: it: it.linger) config.users.users);
in
{
  options = {
    users.users = set (types.submodule user) "Users. One that a package has made keeps what is not set here.";
    users.groups = set group "Groups.";
    security.sudo.wheelNeedsPassword = flag true "Whether `sudo` asks the members of its group for their password.";
  };

  config = {
    assertions = lib.concatMap (what: map (named what) (lib.attrNames config.users.${what})) [ "users" "groups" ];
    systemd.tmpfiles.rules = map (name: "f /var/lib/systemd/linger/${name}") lingering;
    environment.etc."sudoers.d/store" = lib.mkIf (!config.security.sudo.wheelNeedsPassword) {
      text = "%sudo ALL=(ALL:ALL) NOPASSWD: ALL\n";
      mode = "0440";
    };
  };
}
