# The options of each kind of unit, and the text and scripts that they give.
let
  lib = import ../base;
  inherit (lib) types;
  inherit (import ./common.nix) flag lines list option set setting stringOrPath;
  inherit (import ./unit-text.nix) quote section;

  # Lists are joined, and a single value among them counts as one.
  settings = types.attrsOf (
    types.either (types.nullOr setting) (types.coercedTo setting lib.toList (types.listOf setting))
  );
  relations = { after = "After"; before = "Before"; wants = "Wants"; requires = "Requires"; bindsTo = "BindsTo"; partOf = "PartOf"; conflicts = "Conflicts"; onFailure = "OnFailure"; };
  scripts = { script = "ExecStart"; preStart = "ExecStartPre"; postStart = "ExecStartPost"; reload = "ExecReload"; preStop = "ExecStop"; postStop = "ExecStopPost"; };

  installation = {
    enable = flag true "False masks the unit, a package's too.";
    wantedBy = list types.str "Units that start it, such as `multi-user.target`.";
    requiredBy = list types.str "Units that need it.";
    aliases = list types.str "Its other names.";
    replacesPackaged = flag false "Whether it takes the place of a package's unit of this name. If not, it is added to that.";
  };
  common =
    installation
    // lib.mapAttrs (_: key: list types.str "`${key}=`") relations
    // {
      description = option types.str "" "`Description=`";
      unitConfig = option settings { } "Further settings for `[Unit]`.";
    };

  unitSection =
    it:
    section "Unit" (
      lib.mapAttrs' (name: key: lib.nameValuePair key it.${name}) relations
      // lib.optionalAttrs (it.description != "") { Description = it.description; }
      // it.unitConfig
    );

  # A kind that has a section with this title.
  simple = title: key: {
    options = common // { ${key} = option settings { } "The settings for `[${title}]`."; };
    text = _: it: unitSection it + section title it.${key};
  };
in
rec {
  unit.options = installation // { text = lines "The unit's file."; };

  # The files of a service's scripts, by their paths in /etc.
  scriptFiles =
    prefix: it:
    lib.concatMapAttrs (
      name: _:
      lib.optionalAttrs (it.${name} != "") { "${prefix}-${name}" = { text = "#!/bin/bash -e\n${it.${name}}\n"; mode = "0755"; }; }
    ) scripts;

  service.options =
    common
    // lib.mapAttrs (_: key: lines "Bash for `${key}=`, which ends at its first failure.") scripts
    // {
      scriptArgs = option types.str "" "Arguments for `script`, such as `%i`.";
      path = list stringOrPath "Packages whose programs come first on its `PATH`.";
      environment = set (types.nullOr stringOrPath) "Its variables.";
      startAt = option (types.coercedTo types.str lib.toList (types.listOf types.str)) [ ] "Times at which a timer starts it, as for `OnCalendar=`.";
      serviceConfig = option settings { } "The settings for `[Service]`.";
    };

  # `prefix` is as for `scriptFiles`.
  service.text =
    prefix: it:
    let
      folders = lib.concatMap (package: [ "${package}/bin" "${package}/sbin" ]) it.path;
      path = lib.concatStringsSep ":" (folders ++ [ "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin" ]);
      variables = lib.optionalAttrs (it.path != [ ]) { PATH = path; } // lib.filterAttrs (_: value: value != null) it.environment;
      command = name: quote "/etc/${prefix}-${name}" + lib.optionalString (name == "script") " ${it.scriptArgs}";
      ours =
        lib.concatMapAttrs (name: key: lib.optionalAttrs (it.${name} != "") { ${key} = command name; }) scripts
        // { Environment = lib.mapAttrsToList (name: value: quote "${name}=${value}") variables; };
      all = builtins.zipAttrsWith (_: lib.flatten) [ ours it.serviceConfig ];
    in
    # An empty one first drops the command that a package has given.
    unitSection it + section "Service" (all // lib.optionalAttrs (all ? ExecStart) { ExecStart = [ "" ] ++ all.ExecStart; });

  timer = simple "Timer" "timerConfig";
  path = simple "Path" "pathConfig";
  socket = {
    options = (simple "Socket" "socketConfig").options // { listenStreams = list types.str "`ListenStream=`"; };
    text = _: it: unitSection it + section "Socket" ({ ListenStream = it.listenStreams; } // it.socketConfig);
  };
  target = {
    options = common;
    text = _: unitSection;
  };
}
