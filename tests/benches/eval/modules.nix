# A configuration with `size` options, ten to a service, in the module system of nixpkgs.lib.
{ size, library }:
let
  lib = import library;
  inherit (lib) mkOption types;
  name = number: "s${toString number}";
  option = type: default: mkOption { inherit type default; description = "An option."; };
  host.options = { root = option types.str "/srv"; aliases = option (types.listOf types.str) [ ]; };

  service =
    number:
    { config, ... }:
    let
      own = config.services.${name number};
    in
    {
      options.services.${name number} = {
        enable = lib.mkEnableOption (name number);
        port = option types.port 80;
        user = option types.str "nobody";
        level = option (types.enum [ "debug" "info" ]) "info";
        limit = option (types.nullOr types.ints.positive) null;
        flags = option (types.listOf types.str) [ ];
        script = option types.lines "";
        environment = option (types.attrsOf types.str) { };
        listen = option (types.either types.int types.str) 0;
        hosts = option (types.attrsOf (types.submodule host)) { };
      };
      config = lib.mkIf own.enable {
        units.${name number} = "${own.user} ${toString own.port} ${toString own.flags}";
        services.${name number} = {
          user = lib.mkDefault (name number);
          flags = lib.mkBefore [ "--after=${config.services.${name (number / 2)}.user}" ];
          script = lib.mkMerge [ "start" (lib.mkAfter "wait") ];
        };
      };
    };
  settings = number: {
    services.${name number} = {
      enable = lib.mod number 4 != 0;
      port = lib.mkForce (1024 + number);
      flags = [ "--verbose" ];
      environment.NUMBER = toString number;
      hosts.main.aliases = [ "www" ];
    };
  };
  common.options.units = option (types.attrsOf types.str) { };
  modules = [ common ] ++ lib.genList service (size / 10) ++ lib.genList settings (size / 10);
in
builtins.hashString "sha256" (builtins.toJSON (lib.evalModules { inherit modules; }).config)
