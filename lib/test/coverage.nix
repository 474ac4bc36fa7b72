# `coverage.objects` for the manifest: each program, and the sources that a report may show for it.
{ lib, config }:
let
  isSource = name: builtins.match "go\\.mod|.*\\.(go|rs|[ch](pp|xx)?|cc|hh|inc|inl|ipp|tcc)" name != null;
  sourcesIn =
    src:
    lib.cleanSourceWith {
      inherit src;
      name = "sources";
      filter = path: type: if type == "directory" then !builtins.pathExists "${path}/CACHEDIR.TAG" else isSource (baseNameOf path);
    };

  describe =
    { path, src }:
    let
      folder = if src == null then __repository null else src;
    in
    {
      path = "${path}";
      sources = if lib.isPath folder then sourcesIn folder else "${folder}";
      prefix = if lib.isPath folder then __inRepository folder else ".";
    };
in
map describe config.coverage.objects
