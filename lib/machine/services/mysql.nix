# `services.mysql`, which configures Debian's MariaDB server with the options that NixOS has for it.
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
    listOption
    needsSystemd
    nullableOption
    option
    requiredOption
    setting
    submoduleOf
    withDefaultText
    ;
  cfg = config.services.mysql;

  databaseType = submoduleOf {
    name = requiredOption types.str "The name of the database to create.";
    schema = nullableOption types.path "An SQL file to run in the new database.";
  };
  userType = submoduleOf {
    name = requiredOption types.str "The name of the database user. The machine's user of the same name can log in as this user through the Unix socket.";
    ensurePermissions = attrsOption types.str "The privileges to grant to the user, by database and table, such as `\"shop.*\" = \"ALL PRIVILEGES\"`.";
  };

  settingLine =
    key: value:
    if lib.isBool value then
      "${key} = ${formatSetting "1" "0" value}"
    else
      "${key} = \"${lib.escape [ "\\" "\"" ] (formatSetting "" "" value)}\"";
  section =
    title: settings:
    lib.concatLines (
      [ "[${title}]" ]
      ++ lib.flatten (lib.mapAttrsToList (key: value: map (settingLine key) (lib.toList value)) settings)
    );

  quoteIdentifier = name: "`${lib.replaceStrings [ "`" ] [ "``" ] name}`";
  createDatabase = name: "CREATE DATABASE IF NOT EXISTS ${quoteIdentifier name};";
  initialiseDatabase = { name, schema }: [
    (createDatabase name)
    (lib.optional (schema != null) [
      "USE ${quoteIdentifier name};"
      "SOURCE ${schema}"
    ])
  ];
  createUser = { name, ensurePermissions }: [
    "CREATE USER IF NOT EXISTS ${quoteIdentifier name}@localhost IDENTIFIED WITH unix_socket;"
    (lib.mapAttrsToList (
      tables: privileges: "GRANT ${privileges} ON ${tables} TO ${quoteIdentifier name}@localhost;"
    ) ensurePermissions)
  ];

  setUpStatements = lib.flatten [
    (map initialiseDatabase cfg.initialDatabases)
    (lib.optional (cfg.initialScript != null) "SOURCE ${cfg.initialScript}")
    (map createDatabase cfg.ensureDatabases)
    (map createUser cfg.ensureUsers)
  ];
in
{
  options.services.mysql = {
    enable = boolOption false "Whether to run the MariaDB server. The unit `mysql` becomes active once the configured databases and users exist.";
    package = withDefaultText "`pkgs.mariadb-server`" (
      option types.package pkgs.mariadb-server "The package of the database server."
    );
    settings = attrsOption (types.attrsOf (types.either setting (types.listOf setting))) "Settings for MariaDB's `my.cnf`, by section. The server listens on every address unless you set `mysqld.bind-address`.";
    initialDatabases = listOption databaseType "Databases to create when the server first starts, each with an optional schema.";
    initialScript = nullableOption types.path "An SQL file to run when the server first starts.";
    ensureDatabases = listOption types.str "Empty databases to create when the server first starts.";
    ensureUsers = listOption userType "Database users to create when the server first starts.";
    dataDir =
      option types.str "/var/lib/mysql"
        "The directory in which MariaDB keeps its databases. This option is read-only."
      // {
        readOnly = true;
      };
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.mysql" options.services.mysql.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ cfg.package ];
      services.mysql.settings.mysqld.bind-address = lib.mkDefault "*";
      environment.etc = {
        "mysql/mariadb.conf.d/99-store.cnf".text = lib.concatStrings (lib.mapAttrsToList section cfg.settings);
        "mysql/set-up.sql".text = lib.concatLines setUpStatements;
        "mysql/set-up".mode = "0755";
        "mysql/set-up".text = lib.concatLines [
          "#!/bin/bash -e"
          "if [ -e ${cfg.dataDir}/.is-set-up ]; then exit; fi"
          "mariadb --abort-source-on-error </etc/mysql/set-up.sql"
          "touch ${cfg.dataDir}/.is-set-up && sync ${cfg.dataDir}"
        ];
      };
      # The prefix "+" makes systemd run the command as root.
      systemd.services.mariadb.serviceConfig.ExecStartPost = lib.mkIf (setUpStatements != [ ]) [
        "+/etc/mysql/set-up"
      ];
    })
  ];
}
