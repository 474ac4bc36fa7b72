# Calls and arithmetic: `size` Fibonacci numbers, each the slow way.
{ size }:
let
  fibonacci = n: if n < 2 then n else fibonacci (n - 1) + fibonacci (n - 2);
in
builtins.foldl' builtins.add 0 (builtins.genList (n: fibonacci (19 + builtins.bitAnd n 1)) size)
