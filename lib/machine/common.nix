# Short ways to declare an option, and the types and texts that several modules need.
let
  lib = import ../base;
  inherit (lib) types;
in
rec {
  option = type: default: description: lib.mkOption { inherit type default description; };
  required = type: description: lib.mkOption { inherit type description; };
  optional = type: option (types.nullOr type) null;
  flag = option types.bool;
  lines = option types.lines "";
  list = type: option (types.listOf type) [ ];
  set = type: option (types.attrsOf type) { };
  record = options: types.submodule { inherit options; };
  # One whose default the reference describes in these words.
  derived = defaultText: it: it // { inherit defaultText; };

  stringOrPath = types.either types.str types.path;
  setting = types.oneOf [ types.bool types.number types.str types.path ];
  matching = description: pattern: types.strMatching pattern // { inherit description; };
  ipv4 = matching "an IPv4 address" "((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" // {
    hint = value: lib.optionalString (lib.isString value && lib.hasInfix "/" value) "\nhint: what follows the / goes in prefixLength";
  };
  ipv6 = matching "an IPv6 address" "[[:xdigit:]]*:[[:xdigit:].]*:[[:xdigit:]:.]*" // { inherit (ipv4) hint; };
  interfaceName = matching "the name of an interface" "[[:alnum:]_.*-]{1,15}";

  # A setting as text. A path becomes one in the store.
  text =
    yes: no: value:
    if lib.isBool value then
      (if value then yes else no)
    else if lib.isInt value || lib.isFloat value then
      builtins.toJSON value
    else
      "${value}";

  # The failed assertion for something that a container cannot have.
  needsGuest = where: what: lack: {
    inherit where;
    assertion = false;
    message = "${what} needs a guest: a container has ${lack}\nhint: set `virtualisation.backend = \"qemu\"` on this node; the others can stay containers";
  };

  # The assertion for an option that needs systemd, if it `isUsed`.
  needsSystemd = config: name: { where, ... }: isUsed: {
    inherit where;
    assertion = config.systemd.enable || !isUsed;
    message = "${name} needs systemd, and the machine has `systemd.enable = false`\nhint: leave that out, or run the program as one of `jobs`";
  };
}
