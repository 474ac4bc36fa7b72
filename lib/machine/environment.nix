# Options for a machine's packages, its files in /etc, its environment variables and its time zone.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
    option
    stringMatching
    stringOrPath
    submoduleOf
    ;

  nameOrId = types.coercedTo types.ints.u32 toString types.str;
  etcFile = submoduleOf {
    enable = boolOption true "Whether to create the file.";
    text = nullableOption types.lines "The contents of the file.";
    source = nullableOption types.path "A file or directory to put at this path, as an alternative to `text`.";
    mode =
      option (stringMatching "an octal mode in quotes, or \"symlink\"" "symlink|[0-7]{3,4}") "symlink"
        "The permissions of the file, such as `\"0600\"`. With the default, `\"symlink\"`, a `source` is linked and a `text` gets the mode 0644. With an octal mode, a `source` is copied.";
    user = option nameOrId "root" "The user who owns the file, as a name or an ID.";
    group = option nameOrId "root" "The group that owns the file, as a name or an ID.";
  };
  variable = types.coercedTo (types.listOf stringOrPath) (lib.concatMapStringsSep ":" (item: "${item}")) (
    types.coercedTo types.int toString stringOrPath
  );
  # Logging in sets these three variables to suit the user, so /etc/profile.d must not override them.
  loginShellVariables = removeAttrs config.environment.variables [
    "PATH"
    "HOME"
    "USER"
  ];
in
{
  options = {
    environment = {
      systemPackages = listOption types.package "Packages to install on the machine. The programs and systemd units of packages that you build yourself are linked into `/usr/local`.";
      etc = attrsOption etcFile "Files to create in `/etc`, by their path relative to `/etc`.";
      variables = attrsOption variable "Environment variables for the machine's `jobs`, for the commands that the test script runs, and for login shells. If a value is a list, its items are joined with colons.";
    };
    time.timeZone = nullableOption (stringMatching "a zone such as \"Europe/Paris\"" "[[:alnum:]_+/-]+") "The machine's time zone. The default is UTC.";
  };

  config.environment = {
    # A container image has its own variables; see image.nix.
    variables = lib.mkIf (config.image == null) (
      lib.mapAttrs (_: lib.mkDefault) {
        PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
        HOME = "/root";
        USER = "root";
        LANG = "C.UTF-8";
      }
    );
    etc."profile.d/store.sh" = lib.mkIf (config.image == null) {
      text = lib.concatLines (
        lib.mapAttrsToList (name: value: "export ${lib.escapeShellArg "${name}=${value}"}") loginShellVariables
      );
    };
    etc.localtime = lib.mkIf (config.time.timeZone != null) {
      source = "${pkgs.tzdata}/share/zoneinfo/${config.time.timeZone}";
    };
  };
}
