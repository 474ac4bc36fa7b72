# Debian's MariaDB.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) derived flag list needsSystemd option optional record required set setting text;
  cfg = config.services.mysql;

  database = record {
    name = required types.str "The database.";
    schema = optional types.path "SQL that runs in it.";
  };
  user = record {
    name = required types.str "It logs in on the socket, as the machine's user of this name.";
    ensurePermissions = set types.str "Such as `\"shop.*\" = \"ALL PRIVILEGES\"`.";
  };

  line = key: value: if lib.isBool value then "${key} = ${text "1" "0" value}" else "${key} = \"${lib.escape [ "\\" "\"" ] (text "" "" value)}\"";
  section = title: all: lib.concatLines ([ "[${title}]" ] ++ lib.flatten (lib.mapAttrsToList (key: value: map (line key) (lib.toList value)) all));
  name = value: "`${lib.replaceStrings [ "`" ] [ "``" ] value}`";
  create = it: "CREATE DATABASE IF NOT EXISTS ${name it};";

  setUp = lib.flatten [
    (map (it: [ (create it.name) (lib.optional (it.schema != null) [ "USE ${name it.name};" "SOURCE ${it.schema}" ]) ]) cfg.initialDatabases)
    (lib.optional (cfg.initialScript != null) "SOURCE ${cfg.initialScript}")
    (map create cfg.ensureDatabases)
    (map (it: [
      "CREATE USER IF NOT EXISTS ${name it.name}@localhost IDENTIFIED WITH unix_socket;"
      (lib.mapAttrsToList (on: rights: "GRANT ${rights} ON ${on} TO ${name it.name}@localhost;") it.ensurePermissions)
    ]) cfg.ensureUsers)
  ];
in
{
  options.services.mysql = {
    enable = flag false "Whether to run it. The unit `mysql` is active once all below is done.";
    package = derived "`pkgs.mariadb-server`" (option types.package pkgs.mariadb-server "The server.");
    settings = set (types.attrsOf (types.either setting (types.listOf setting))) "For `my.cnf`, by section. It listens on every address unless `mysqld.bind-address` says otherwise.";
    initialDatabases = list database "Databases to create at the first start.";
    initialScript = optional types.path "SQL that runs then.";
    ensureDatabases = list types.str "Empty databases to create then.";
    ensureUsers = list user "Users to create then.";
    dataDir = option types.str "/var/lib/mysql" "Where Debian has the databases." // { readOnly = true; };
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.mysql" options.services.mysql.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ cfg.package ];
      services.mysql.settings.mysqld.bind-address = lib.mkDefault "*";
      environment.etc = {
        "mysql/mariadb.conf.d/99-store.cnf".text = lib.concatStrings (lib.mapAttrsToList section cfg.settings);
        "mysql/set-up.sql".text = lib.concatLines setUp;
        "mysql/set-up".mode = "0755";
        "mysql/set-up".text = lib.concatLines [
          "#!/bin/bash -e"
          "if [ -e ${cfg.dataDir}/.is-set-up ]; then exit; fi"
          "mariadb --abort-source-on-error </etc/mysql/set-up.sql"
          "touch ${cfg.dataDir}/.is-set-up && sync ${cfg.dataDir}"
        ];
      };
      # The plus runs it as root.
      systemd.services.mariadb.serviceConfig.ExecStartPost = lib.mkIf (setUp != [ ]) [ "+/etc/mysql/set-up" ];
    })
  ];
}
