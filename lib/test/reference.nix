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
  section =
    name: options: lib.optionalString (!options.internal or false) "\n## `${name}`\n\n${table [ name ] options}";
in
''
  # Options

  This page is generated from the modules in `lib/`. The guides to [tests](../guides/tests.md) and
  [machines](../guides/machines.md) show how to use the options.

  A *spec* is the Nix file that describes a test. The page has three parts:

  - The first table lists the options at the top level of a spec.
  - The tables after it list the options of one machine, which go under `nodes.NAME`. A machine is either a QEMU virtual
    machine (a *guest*) or a [container](../guides/containers.md). The *host* is the computer on which you run `store`.
  - The last table lists the options of a spec for [`store converge`](../guides/converge.md), which checks a Puppet,
    Ansible or shell configuration script. An *action* there is one Puppet resource, Ansible task or shell command.

  In an option's name, `NAME` stands for a name of your choice, and `*` stands for an item of a list. If the column
  "Default" is empty, you have to set the option. The type "a set of options" means that the option has options of its
  own, which usually follow in the next rows.

  ## A spec

''
+ table [ ] (optionsOf ./options.nix)
+ lib.concatStrings (lib.mapAttrsToList section (optionsOf ../machine))
+ "\n## A spec of `store converge`\n\n"
+ table [ ] (optionsOf ../converge/options.nix)
