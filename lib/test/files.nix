# Lists the files to create on a machine before its services start: `environment.etc`, systemd's
# units, and apt's sources. The agent, the program that `store` runs in each machine, creates them.
# The list is part of the machine's JSON description; see manifest.nix.
{
  lib,
  config,
  options,
  # Whether the machine has a screen.
  graphics,
  # Takes "FILE:LINE" or null, and a message, and throws an error about this machine.
  throwAt,
}:
let
  parseOctal =
    text:
    lib.foldl' (number: index: number * 8 + builtins.fromJSON (lib.substring index 1 text)) 0 (
      lib.range 0 (lib.stringLength text - 1)
    );
  symlink = path: target: {
    inherit path;
    content.link = "${target}";
  };
  textFile = path: text: {
    inherit path;
    content.text = {
      inherit text;
      mode = parseOctal "644";
    };
  };

  etcFile =
    path:
    {
      text,
      source,
      mode,
      user,
      group,
      ...
    }:
    let
      fail = problem: throwAt options.environment.etc.where "environment.etc.\"${path}\" ${problem}";
      owner =
        if user == "root" && group == "root" then
          null
        else
          [
            user
            group
          ];
      permissions = parseOctal (if mode == "symlink" then "644" else mode);
    in
    {
      inherit owner;
      path = "/etc/${path}";
      content =
        if builtins.match "/*|(.*/)?\\.\\.?(/.*)?" path != null then
          fail "is not a path inside /etc"
        else if source != null && mode == "symlink" && owner == null then
          { link = "${source}"; }
        else if source != null then
          {
            copy = {
              source = "${source}";
              mode = permissions;
            };
          }
        else if text != null then
          {
            text = {
              inherit text;
              mode = permissions;
            };
          }
        else
          fail "needs a text or a source";
    };

  # `scope` is "system" or "user".
  unitFiles =
    scope: units:
    let
      directory = "/etc/systemd/${scope}";
      concatMapUnits = function: lib.concatLists (lib.mapAttrsToList function units);
      aliasLinks = name: unit: map (alias: symlink "${directory}/${alias}" name) unit.aliases;
      # These are the links that `systemctl enable` would create.
      enableLinks =
        name: unit:
        let
          linksIn = suffix: map (dependent: symlink "${directory}/${dependent}.${suffix}/${name}" "../${name}");
        in
        lib.optionals unit.enable (linksIn "wants" unit.wantedBy ++ linksIn "requires" unit.requiredBy);
      unitFile =
        name: unit:
        if builtins.match "[[:alnum:]:_.@\\-]{1,240}\\.[a-z]+" name == null then
          throwAt null "'${name}' is not a valid name for a systemd unit or a job: use only letters, digits and ':_.@-'"
        else if !unit.enable then
          symlink "${directory}/${name}" "/dev/null"
        else if unit.replacesPackaged then
          textFile "${directory}/${name}" unit.text
        else
          # The agent writes this as a drop-in if a package has a unit of the same name.
          {
            path = "${directory}/${name}";
            content.unit = unit.text;
          };
    in
    # The alias links come first. If a unit is also declared under an alias's name, the agent then
    # finds the link, and writes that unit's settings as a drop-in for the link's target.
    concatMapUnits aliasLinks ++ lib.mapAttrsToList unitFile units ++ concatMapUnits enableLinks;

  maskedWithoutScreen = lib.genAttrs [ "getty@tty1.service" "getty-static.service" ] (_: {
    enable = false;
    aliases = [ ];
  });
in
{
  # The files that the machine's options declare.
  declared =
    unitFiles "system" (
      lib.optionalAttrs (config.systemd.enable && !graphics) maskedWithoutScreen // config.systemd.units
    )
    ++ unitFiles "user" config.systemd.user.units
    ++ lib.mapAttrsToList etcFile (lib.filterAttrs (_: file: file.enable) config.environment.etc);

  # Returns the files that make these apt repositories available. They include apt's package lists, so
  # that the machine needs no `apt-get update`.
  forRepositories =
    repositories:
    let
      directory = number: "/var/lib/store/apt/${toString number}";
      links = number: repository: [
        (symlink (directory number) repository)
        (symlink "/var/lib/apt/lists/${lib.replaceStrings [ "/" ] [ "_" ] (directory number)}_._Packages" "${directory number}/Packages")
      ];
      sources = lib.imap1 (number: _: "deb [trusted=yes target=Packages] file:${directory number} ./") repositories;
    in
    lib.optional (repositories != [ ]) (textFile "/etc/apt/sources.list.d/store.list" (lib.concatLines sources))
    ++ lib.concatLists (lib.imap1 links repositories);
}
