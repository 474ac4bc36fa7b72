# Options for a machine's users and groups, in addition to those that its packages create.
{
  config,
  lib,
  options,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
    stringMatching
    submoduleOf
    withDefaultText
    ;

  passwdField = stringMatching "a line without a colon" "[^:\n]*";
  userModule = { config, ... }: {
    options = {
      isNormalUser = boolOption false "Whether the account is for a person. Such a user gets an ID of 1000 or more, a home directory in `/home`, and bash as the shell.";
      isSystemUser = boolOption false "Whether the account is for a service. Such a user gets an ID below 1000 and cannot log in. Every user without `isNormalUser` is a system user.";
      uid = nullableOption types.ints.u32 "The ID of the user. By default, a free ID is chosen.";
      group = nullableOption types.str "The user's primary group, which is created if it does not exist. The default is a group with the user's name.";
      extraGroups = listOption types.str "The user's supplementary groups. Unless you declare a group named `wheel`, that name stands for Debian's group `sudo`.";
      description = nullableOption passwdField "The user's full name.";
      home = nullableOption passwdField "The user's home directory.";
      createHome = withDefaultText "`isNormalUser`" (
        boolOption config.isNormalUser "Whether to create the user's home directory."
      );
      shell = nullableOption (types.either passwdField types.package) "The user's login shell, as a path or as a package such as `pkgs.zsh`.";
      password = nullableOption types.str "The user's password in plain text. Anyone who can read the store can read this password.";
      initialPassword = nullableOption types.str "The user's password in plain text, if `password` is not set.";
      hashedPassword = nullableOption passwdField "The hash of the user's password, in the format of crypt(3).";
      initialHashedPassword = nullableOption passwdField "The hash of the user's password, if `hashedPassword` is not set.";
      linger = boolOption false "Whether the user's systemd service manager starts at boot, without a login.";
      openssh.authorizedKeys.keys = listOption types.str "Public SSH keys with which the user may log in.";
      openssh.authorizedKeys.keyFiles = listOption types.path "Files of public SSH keys with which the user may log in.";
    };
  };
  group = submoduleOf {
    gid = nullableOption types.ints.u32 "The ID of the group. By default, a free ID is chosen.";
    members = listOption types.str "The users who have this group as a supplementary group.";
  };

  # `kind` is "users" or "groups". `where` is the "FILE:LINE" at which the option was set.
  assertValidName = kind: name: {
    inherit (options.users.${kind}) where;
    assertion = builtins.match "[[:alpha:]_][[:alnum:]_.-]{0,31}\\$?" name != null;
    message = "users.${kind} has '${name}'; a name is up to 32 letters, digits, '_', '.' and '-', and starts with a letter or '_'";
  };
  lingeringUsers = lib.attrNames (lib.filterAttrs (_: user: user.linger) config.users.users);
in
{
  options = {
    users.users = attrsOption (types.submodule userModule) "The machine's users, by name. If a package has already created a user, only the properties that you set are changed.";
    users.groups = attrsOption group "The machine's groups, by name.";
    security.sudo.wheelNeedsPassword = boolOption true "Whether `sudo` asks the members of Debian's group `sudo`, which takes the place of NixOS's `wheel`, for their password.";
  };

  config = {
    assertions = lib.concatMap (kind: map (assertValidName kind) (lib.attrNames config.users.${kind})) [
      "users"
      "groups"
    ];
    systemd.tmpfiles.rules = map (name: "f /var/lib/systemd/linger/${name}") lingeringUsers;
    environment.etc."sudoers.d/store" = lib.mkIf (!config.security.sudo.wheelNeedsPassword) {
      text = "%sudo ALL=(ALL:ALL) NOPASSWD: ALL\n";
      mode = "0440";
    };
  };
}
