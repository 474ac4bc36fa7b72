# Generates docs/reference/options.md from the declarations of all options.
let
  lib = import ../base;
  table = import ../modules/reference.nix lib;
  optionsOf =
    module:
    (lib.evalModules {
      modules = [ module ];
      specialArgs = {
        name = "NAME";
        nodes = { };
        pkgs = import ../. { };
      };
    }).options;
  section = name: options: "\n## `${name}`\n\n${table [ name ] options}";
in
''
  # Options

  This page is generated from the modules in `lib/`. The guides to [tests](../guides/tests.md) and
  [machines](../guides/machines.md) show how to use the options.

  The first table lists the options at the top level of a test's spec. The last table lists the options of a spec for
  [`store converge`](../guides/converge.md). All other options belong to a machine, under `nodes.NAME`.
  In an option's name, `NAME` stands for a name of your choice, and `*` stands for an item of a list.

  ## A spec

''
+ table [ ] (optionsOf ./options.nix)
+ lib.concatStrings (lib.mapAttrsToList section (optionsOf ../machine))
+ "\n## A spec of `store converge`\n\n"
+ table [ ] (optionsOf ../converge/options.nix)
