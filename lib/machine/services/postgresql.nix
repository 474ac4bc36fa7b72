# `services.postgresql`, which configures Debian's PostgreSQL server with the options that NixOS has for it.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../../modules/option-helpers.nix)
    attrsOption
    boolOption
    formatSetting
    linesOption
    listOption
    needsSystemd
    nullableOption
    option
    requiredOption
    setting
    submoduleOf
    ;
  cfg = config.services.postgresql;

  version = "17";
  clusterPath = "postgresql/${version}/main";

  userType = submoduleOf {
    name = requiredOption types.str "The name of the role to create.";
    ensureDBOwnership = boolOption false "Whether the role owns the database that has the same name.";
    ensureClauses = attrsOption (types.oneOf [
      types.bool
      types.int
      types.str
    ]) "Attributes to give the role with `ALTER ROLE`, such as `superuser = true` or `password = \"secret\"`.";
  };

  quoteString = value: "'${lib.replaceStrings [ "'" ] [ "''" ] value}'";
  quoteIdentifier = value: "\"${lib.replaceStrings [ "\"" ] [ "\"\"" ] value}\"";
  settingLine =
    key: value:
    "${key} = ${
      quoteString (lib.escape [ "\\" ] (lib.concatMapStringsSep "," (formatSetting "on" "off") (lib.toList value)))
    }";
  roleClause =
    key: value:
    if lib.isBool value then
      lib.optionalString (!value) "no" + key
    else
      "${lib.replaceStrings [ "_" ] [ " " ] key} ${if lib.isInt value then toString value else quoteString value}";
  # Returns SQL that runs `statement` unless `table` has a row whose `column` is `value`. psql's \gexec
  # runs the text that a query returns.
  unlessExists =
    table: column: value: statement:
    "SELECT ${quoteString statement} WHERE NOT EXISTS (SELECT FROM ${table} WHERE ${column} = ${quoteString value}) \\gexec";

  setUpStatements = lib.flatten [
    (lib.optional (cfg.initialScript != null) [
      "\\include ${quoteString "${cfg.initialScript}"}"
      "\\connect postgres"
    ])
    (map (
      name: unlessExists "pg_database" "datname" name "CREATE DATABASE ${quoteIdentifier name}"
    ) cfg.ensureDatabases)
    (map (user: [
      (unlessExists "pg_roles" "rolname" user.name "CREATE USER ${quoteIdentifier user.name}")
      "ALTER ROLE ${quoteIdentifier user.name} ${toString (lib.mapAttrsToList roleClause user.ensureClauses)};"
      (lib.optional user.ensureDBOwnership "ALTER DATABASE ${quoteIdentifier user.name} OWNER TO ${quoteIdentifier user.name};")
    ]) cfg.ensureUsers)
  ];
in
{
  options.services.postgresql = {
    enable = boolOption false "Whether to run the PostgreSQL server. The unit `postgresql` becomes active once the configured databases and roles exist.";
    enableTCPIP = boolOption false "Whether PostgreSQL listens on every address, and not only on the loopback address.";
    settings = attrsOption (types.either setting (types.listOf setting)) "Settings for `postgresql.conf`.";
    authentication = linesOption "Rules for client authentication, as lines for `pg_hba.conf`. They take precedence over Debian's default rules.";
    identMap = linesOption "Mappings from system users to database roles, as lines for `pg_ident.conf`.";
    initialScript = nullableOption types.path "An SQL file to run when the server first starts.";
    ensureDatabases = listOption types.str "Databases to create when the server first starts.";
    ensureUsers = listOption userType "Roles to create when the server first starts.";
    dataDir =
      option types.str "/var/lib/${clusterPath}"
        "The directory in which PostgreSQL keeps its data. This option is read-only."
      // {
        readOnly = true;
      };
  };

  config = lib.mkMerge [
    {
      assertions = [ (needsSystemd config "services.postgresql" options.services.postgresql.enable cfg.enable) ];
    }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.postgresql ];
      services.postgresql.settings = {
        port = lib.mkDefault 5432;
        listen_addresses = lib.mkDefault (if cfg.enableTCPIP then "*" else "localhost");
      };
      environment.etc = {
        "${clusterPath}/conf.d/store.conf".text = lib.concatLines (lib.mapAttrsToList settingLine cfg.settings);
        "${clusterPath}/pg_ident.conf".text = "${cfg.identMap}\n";
        "${clusterPath}/pg_hba.conf".text = lib.concatLines [
          cfg.authentication
          "local all,replication all peer"
          "host all,replication all 127.0.0.1/32 scram-sha-256"
          "host all,replication all ::1/128 scram-sha-256"
        ];
        "${clusterPath}/set-up.sql".text = lib.concatLines setUpStatements;
      };
      # On Debian, postgresql.service only groups the units of the database clusters, and is active even if
      # they fail. These settings make it wait for the cluster, and fail with it.
      systemd.services.postgresql = {
        after = [ "postgresql@${version}-main.service" ];
        requires = [ "postgresql@${version}-main.service" ];
        serviceConfig.User = "postgres";
        postStart = lib.mkIf (setUpStatements != [ ]) (
          lib.concatLines [
            "if [ -e ${cfg.dataDir}/.is-set-up ]; then exit; fi"
            "/usr/lib/postgresql/${version}/bin/psql -q -p ${toString cfg.settings.port} -v ON_ERROR_STOP=1 -f /etc/${clusterPath}/set-up.sql"
            "touch ${cfg.dataDir}/.is-set-up && sync ${cfg.dataDir}"
          ]
        );
      };
      systemd.targets.postgresql = {
        wantedBy = [ "multi-user.target" ];
        requires = [ "postgresql.service" ];
        after = [ "postgresql.service" ];
      };
    })
  ];
}
