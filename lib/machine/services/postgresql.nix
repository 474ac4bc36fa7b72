# Debian's PostgreSQL.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) flag lines list needsSystemd option optional record required set setting text;
  cfg = config.services.postgresql;

  VERSION = "17";
  folder = "postgresql/${VERSION}/main";

  user = record {
    name = required types.str "The role.";
    ensureDBOwnership = flag false "Whether it owns the database of its name.";
    ensureClauses = set (types.oneOf [ types.bool types.int types.str ]) "For `ALTER ROLE`, such as `superuser = true` or `password = \"secret\"`.";
  };

  string = value: "'${lib.replaceStrings [ "'" ] [ "''" ] value}'";
  name = value: "\"${lib.replaceStrings [ "\"" ] [ "\"\"" ] value}\"";
  settingLine = key: value: "${key} = ${string (lib.escape [ "\\" ] (lib.concatMapStringsSep "," (text "on" "off") (lib.toList value)))}";
  clause =
    key: value:
    if lib.isBool value then
      lib.optionalString (!value) "no" + key
    else
      "${lib.replaceStrings [ "_" ] [ " " ] key} ${if lib.isInt value then toString value else string value}";
  unless = table: column: value: statement: "SELECT ${string statement} WHERE NOT EXISTS (SELECT FROM ${table} WHERE ${column} = ${string value}) \\gexec";

  setUp = lib.flatten [
    (lib.optional (cfg.initialScript != null) [ "\\include ${string "${cfg.initialScript}"}" "\\connect postgres" ])
    (map (it: unless "pg_database" "datname" it "CREATE DATABASE ${name it}") cfg.ensureDatabases)
    (map (it: [
      (unless "pg_roles" "rolname" it.name "CREATE USER ${name it.name}")
      "ALTER ROLE ${name it.name} ${toString (lib.mapAttrsToList clause it.ensureClauses)};"
      (lib.optional it.ensureDBOwnership "ALTER DATABASE ${name it.name} OWNER TO ${name it.name};")
    ]) cfg.ensureUsers)
  ];
in
{
  options.services.postgresql = {
    enable = flag false "Whether to run it. The unit `postgresql` is active once all below is done.";
    enableTCPIP = flag false "Whether it listens on more than loopback.";
    settings = set (types.either setting (types.listOf setting)) "For `postgresql.conf`.";
    authentication = lines "Lines for `pg_hba.conf`, before Debian's defaults.";
    identMap = lines "Lines for `pg_ident.conf`.";
    initialScript = optional types.path "SQL that runs at the first start.";
    ensureDatabases = list types.str "Databases to create then.";
    ensureUsers = list user "Roles to create then.";
    dataDir = option types.str "/var/lib/${folder}" "Where Debian has the cluster." // { readOnly = true; };
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.postgresql" options.services.postgresql.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.postgresql ];
      services.postgresql.settings = {
        port = lib.mkDefault 5432;
        listen_addresses = lib.mkDefault (if cfg.enableTCPIP then "*" else "localhost");
      };
      environment.etc = {
        "${folder}/conf.d/store.conf".text = lib.concatLines (lib.mapAttrsToList settingLine cfg.settings);
        "${folder}/pg_ident.conf".text = "${cfg.identMap}\n";
        "${folder}/pg_hba.conf".text = lib.concatLines [
          cfg.authentication
          "local all,replication all peer"
          "host all,replication all 127.0.0.1/32 scram-sha-256"
          "host all,replication all ::1/128 scram-sha-256"
        ];
        "${folder}/set-up.sql".text = lib.concatLines setUp;
      };
      # Debian's unit of this name only stands for those of the clusters, whether they start or not.
      systemd.services.postgresql = {
        after = [ "postgresql@${VERSION}-main.service" ];
        requires = [ "postgresql@${VERSION}-main.service" ];
        serviceConfig.User = "postgres";
        postStart = lib.mkIf (setUp != [ ]) (lib.concatLines [
          "if [ -e ${cfg.dataDir}/.is-set-up ]; then exit; fi"
          "/usr/lib/postgresql/${VERSION}/bin/psql -q -p ${toString cfg.settings.port} -v ON_ERROR_STOP=1 -f /etc/${folder}/set-up.sql"
          "touch ${cfg.dataDir}/.is-set-up && sync ${cfg.dataDir}"
        ]);
      };
      systemd.targets.postgresql = {
        wantedBy = [ "multi-user.target" ];
        requires = [ "postgresql.service" ];
        after = [ "postgresql.service" ];
      };
    })
  ];
}
