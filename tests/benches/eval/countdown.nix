# A loop of `size` steps, written as a function that calls itself. Nix stops at 10,000.
{ size }:
let
  count = n: sum: if n == 0 then sum else builtins.seq sum (count (n - 1) (sum + n));
in
count size 0
