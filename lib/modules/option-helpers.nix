# Shorthands for declaring options, and the types and assertions that several modules share.
# Each `…Option` function takes the option's description as its last argument.
let
  lib = import ../base;
  inherit (lib) types;
in
rec {
  option =
    type: default: description:
    lib.mkOption { inherit type default description; };
  requiredOption = type: description: lib.mkOption { inherit type description; };
  nullableOption = type: option (types.nullOr type) null;
  boolOption = option types.bool;
  linesOption = option types.lines "";
  listOption = type: option (types.listOf type) [ ];
  attrsOption = type: option (types.attrsOf type) { };
  # Sets the text that the option reference shows in place of a default that is computed.
  withDefaultText = defaultText: declaration: declaration // { inherit defaultText; };

  submoduleOf = options: types.submodule { inherit options; };
  stringOrPath = types.either types.str types.path;
  # A single value in a program's configuration file.
  setting = types.oneOf [
    types.bool
    types.number
    types.str
    types.path
  ];
  stringMatching = description: pattern: types.strMatching pattern // { inherit description; };
  ipv4 =
    stringMatching "an IPv4 address" "((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
    // {
      # A type's `hint` returns advice to append to the error about an invalid value.
      hint =
        value:
        lib.optionalString (
          lib.isString value && lib.hasInfix "/" value
        ) "\nhint: write only the address here, and the number after the / as prefixLength";
    };
  ipv6 = stringMatching "an IPv6 address" "[[:xdigit:]]*:[[:xdigit:].]*:[[:xdigit:]:.]*" // {
    inherit (ipv4) hint;
  };
  interfaceName = stringMatching "the name of an interface" "[[:alnum:]_.*-]{1,15}";

  # Formats a `setting` for a configuration file. A path is copied into the store.
  formatSetting =
    trueText: falseText: value:
    if lib.isBool value then
      (if value then trueText else falseText)
    else if lib.isInt value || lib.isFloat value then
      builtins.toJSON value
    else
      "${value}";

  # Returns a failing assertion for a `feature` that needs a VM but is used on a container.
  # `where` is the "FILE:LINE" that the error names, or null. `limitation` completes the sentence
  # "a container has …".
  needsGuest = where: feature: limitation: {
    inherit where;
    assertion = false;
    message = "${feature} needs a guest: a container has ${limitation}\nhint: set `virtualisation.backend = \"qemu\"` on this node; the other nodes can stay containers";
  };

  # Returns an assertion that fails if the option called `name` is used on a machine without systemd.
  # `evaluatedOption` is that option's entry in the module argument `options`.
  needsSystemd = config: name: evaluatedOption: isUsed: {
    inherit (evaluatedOption) where;
    assertion = config.systemd.enable || !isUsed;
    message = "${name} needs systemd, and the machine has `systemd.enable = false`\nhint: remove `systemd.enable = false`, or run the program as one of `jobs`";
  };
}
