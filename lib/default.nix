# `import <store> { }` gives `pkgs`.
{ }: import ./pkgs
