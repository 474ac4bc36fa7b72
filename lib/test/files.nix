# The files of a machine's manifest.
{ lib, config, options, graphics, problemAt }:
let
  octal =
    text:
    lib.foldl' (number: n: number * 8 + builtins.fromJSON (lib.substring n 1 text)) 0 (
      lib.range 0 (lib.stringLength text - 1)
    );
  link = path: target: { inherit path; content.link = "${target}"; };
  plain = path: text: { inherit path; content.text = { inherit text; mode = octal "644"; }; };

  etcFile =
    path:
    { text, source, mode, user, group, ... }:
    let
      problem = text: problemAt options.environment.etc.where "environment.etc.\"${path}\" ${text}";
      owner = if [ user group ] == [ "root" "root" ] then null else [ user group ];
      bits = octal (if mode == "symlink" then "644" else mode);
    in
    {
      inherit owner;
      path = "/etc/${path}";
      content =
        if builtins.match "/*|(.*/)?\\.\\.?(/.*)?" path != null then
          problem "is not a path inside /etc"
        else if source != null && mode == "symlink" && owner == null then
          { link = "${source}"; }
        else if source != null then
          { copy = { source = "${source}"; mode = bits; }; }
        else if text != null then
          { text = { inherit text; mode = bits; }; }
        else
          problem "needs a text or a source";
    };

  # Aliases come first, since a unit that is declared under one is added to what that leads to.
  unitFiles =
    scope: all:
    let
      folder = "/etc/systemd/${scope}";
      each = function: lib.concatLists (lib.mapAttrsToList function all);
      wanted = name: kind: map (by: link "${folder}/${by}.${kind}/${name}" "../${name}");
      file =
        name: it:
        if builtins.match "[[:alnum:]:_.@\\-]{1,240}\\.[a-z]+" name == null then
          problemAt null "systemd takes no unit or job called '${name}': a name is letters, digits and ':_.@-'"
        else if !it.enable then
          link "${folder}/${name}" "/dev/null"
        else if it.replacesPackaged then
          plain "${folder}/${name}" it.text
        else
          { path = "${folder}/${name}"; content.unit = it.text; };
    in
    each (name: it: map (alias: link "${folder}/${alias}" name) it.aliases)
    ++ lib.mapAttrsToList file all
    ++ each (name: it: lib.optionals it.enable (wanted name "wants" it.wantedBy ++ wanted name "requires" it.requiredBy));

  withoutScreen = lib.genAttrs [ "getty@tty1.service" "getty-static.service" ] (_: { enable = false; aliases = [ ]; });
in
{
  declared =
    unitFiles "system" (lib.optionalAttrs (config.systemd.enable && !graphics) withoutScreen // config.systemd.units)
    ++ unitFiles "user" config.systemd.user.units
    ++ lib.mapAttrsToList etcFile (lib.filterAttrs (_: it: it.enable) config.environment.etc);

  # apt's own lists are put in place too, so that no `apt-get update` is needed.
  forRepositories =
    repositories:
    let
      folder = n: "/var/lib/store/apt/${toString n}";
      links = n: repository: [
        (link (folder n) repository)
        (link "/var/lib/apt/lists/${lib.replaceStrings [ "/" ] [ "_" ] (folder n)}_._Packages" "${folder n}/Packages")
      ];
      sources = lib.imap1 (n: _: "deb [trusted=yes target=Packages] file:${folder n} ./") repositories;
    in
    lib.optional (repositories != [ ]) (plain "/etc/apt/sources.list.d/store.list" (lib.concatLines sources))
    ++ lib.concatLists (lib.imap1 links repositories);
}
