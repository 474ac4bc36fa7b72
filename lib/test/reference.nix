# The text of docs/reference/options.md.
let
  lib = import ../base;
  table = import ../modules/reference.nix lib;
  optionsOf = module: (lib.evalModules {
    modules = [ module ];
    specialArgs = { name = "NAME"; nodes = { }; pkgs = import ../. { }; };
  }).options;
  section = name: options: "\n## `${name}`\n\n${table [ name ] options}";
in
''
  # Options

  This page is generated from the modules in `lib/`.
  [Tests](tests.md) and [Machines](machines.md) explain them. The first table is for the top of a spec,
  the last for one of [`store converge`](converge.md), and the others are for a node. `NAME` is a name of your choice, and `*` an item of a list.

  ## A spec

''
+ table [ ] (optionsOf ./options.nix)
+ lib.concatStrings (lib.mapAttrsToList section (optionsOf ../machine))
+ "\n## A spec of `store converge`\n\n"
+ table [ ] (optionsOf ../converge/options.nix)
