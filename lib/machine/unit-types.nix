# Describes each type of systemd unit as `{ options, text }`. `options` declares the unit's options.
# `text scriptPrefix unit` returns the unit file, where `unit` has the values of those options, and
# `scriptPrefix` is the start of the paths of the unit's scripts, relative to /etc. The attribute
# `scriptFiles` is a helper and not a type.
let
  lib = import ../base;
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    linesOption
    listOption
    option
    setting
    stringOrPath
    ;
  inherit (import ./unit-text.nix) quote section;

  # The settings of one section. If any module defines a setting as a list, all its definitions are concatenated.
  settings = types.attrsOf (
    types.either (types.nullOr setting) (types.coercedTo setting lib.toList (types.listOf setting))
  );
  # These two sets map the name of an option to the name of systemd's setting.
  dependencySettings = {
    after = "After";
    before = "Before";
    wants = "Wants";
    requires = "Requires";
    bindsTo = "BindsTo";
    partOf = "PartOf";
    conflicts = "Conflicts";
    onFailure = "OnFailure";
  };
  scriptSettings = {
    script = "ExecStart";
    preStart = "ExecStartPre";
    postStart = "ExecStartPost";
    reload = "ExecReload";
    preStop = "ExecStop";
    postStop = "ExecStopPost";
  };

  installOptions = {
    enable = boolOption true "Whether the unit can start. Setting this to false masks the unit, even if it comes from a package.";
    wantedBy = listOption types.str "Units that start this unit, such as `multi-user.target`.";
    requiredBy = listOption types.str "Units that start this unit, and that fail if it fails.";
    aliases = listOption types.str "Other names for the unit.";
    replacesPackaged = boolOption false "Whether the unit replaces a package's unit of the same name. By default, its settings are added to the package's unit.";
  };
  commonOptions =
    installOptions
    // lib.mapAttrs (
      _: key: listOption types.str "The units to list in systemd's `${key}=` setting."
    ) dependencySettings
    // {
      description = option types.str "" "The description of the unit, for systemd's `Description=` setting.";
      unitConfig = option settings { } "Additional settings for the `[Unit]` section of the unit file.";
    };

  unitSection =
    unit:
    section "Unit" (
      lib.mapAttrs' (name: key: lib.nameValuePair key unit.${name}) dependencySettings
      // lib.optionalAttrs (unit.description != "") { Description = unit.description; }
      // unit.unitConfig
    );

  # Returns a type of unit whose own section, called `title`, comes from the option `optionName`.
  typeWithSection = title: optionName: {
    options = commonOptions // {
      ${optionName} = option settings { } "Settings for the `[${title}]` section of the unit file.";
    };
    text = _: unit: unitSection unit + section title unit.${optionName};
  };
in
{
  # An entry of `systemd.units`. It is given as the text of a unit file, so this type has no function `text`.
  unit.options = installOptions // {
    text = linesOption "The contents of the unit file.";
  };

  # Returns a service's scripts as entries for `environment.etc`.
  scriptFiles =
    scriptPrefix: service:
    lib.concatMapAttrs (
      name: _:
      lib.optionalAttrs (service.${name} != "") {
        "${scriptPrefix}-${name}" = {
          text = "#!/bin/bash -e\n${service.${name}}\n";
          mode = "0755";
        };
      }
    ) scriptSettings;

  service.options =
    commonOptions
    // lib.mapAttrs (
      _: key:
      linesOption "A bash script that the service runs as its `${key}=` command. The script stops at the first command that fails."
    ) scriptSettings
    // {
      scriptArgs = option types.str "" "Arguments to pass to the service's `script`, such as `%i`.";
      path = listOption stringOrPath "Packages whose programs come first on the service's `PATH`.";
      environment = attrsOption (types.nullOr stringOrPath) "Environment variables for the service.";
      startAt = option (types.coercedTo types.str lib.toList (
        types.listOf types.str
      )) [ ] "Times at which a timer starts the service, in the format of systemd's `OnCalendar=` setting.";
      serviceConfig = option settings { } "Settings for the `[Service]` section of the unit file.";
    };

  service.text =
    scriptPrefix: service:
    let
      directories = lib.concatMap (package: [
        "${package}/bin"
        "${package}/sbin"
      ]) service.path;
      path = lib.concatStringsSep ":" (directories ++ [ "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin" ]);
      variables =
        lib.optionalAttrs (service.path != [ ]) { PATH = path; }
        // lib.filterAttrs (_: value: value != null) service.environment;
      command =
        name: quote "/etc/${scriptPrefix}-${name}" + lib.optionalString (name == "script") " ${service.scriptArgs}";
      generated =
        lib.concatMapAttrs (
          name: key: lib.optionalAttrs (service.${name} != "") { ${key} = command name; }
        ) scriptSettings
        // {
          Environment = lib.mapAttrsToList (name: value: quote "${name}=${value}") variables;
        };
      merged = builtins.zipAttrsWith (_: lib.flatten) [
        generated
        service.serviceConfig
      ];
      # An empty `ExecStart=` clears the command that a package's unit has set.
      replaceCommand = lib.optionalAttrs (merged ? ExecStart) { ExecStart = [ "" ] ++ merged.ExecStart; };
    in
    unitSection service + section "Service" (merged // replaceCommand);

  timer = typeWithSection "Timer" "timerConfig";
  path = typeWithSection "Path" "pathConfig";
  socket = {
    options = (typeWithSection "Socket" "socketConfig").options // {
      listenStreams = listOption types.str "The addresses on which the socket listens, for systemd's `ListenStream=` setting.";
    };
    text =
      _: socket:
      unitSection socket + section "Socket" ({ ListenStream = socket.listenStreams; } // socket.socketConfig);
  };
  target = {
    options = commonOptions;
    text = _: unitSection;
  };
}
