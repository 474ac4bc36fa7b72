# A loop of `size` steps, each of which makes a set, a list and a string, and keeps none.
# It has two levels, since Nix cannot recurse so deeply.
{ size }:
with builtins;
let
  step = sum: n: let made = { text = "n${toString n}"; list = [ sum n ]; }; in head made.list + stringLength made.text;
  round = sum: r: foldl' step sum (genList (n: r * 1000 + n) 1000);
in
foldl' round 0 (genList (r: r) (size / 1000))
