# A graph of `size` trivial derivations. With `linked`, each depends on up to three others, and the
# result is the one at the top. `slice = n` selects the nth hundred of the derivations instead.
# `floating` makes them content-addressed, and a new `salt` forces them to be rebuilt.
{ size, tools, linked ? false, floating ? false, salt ? "", slice ? null }:
with builtins;
let
  busybox = "${path { path = tools; name = "tools"; }}/busybox";
  addressing = { __contentAddressed = true; outputHashAlgo = "sha256"; outputHashMode = "recursive"; };
  below = n: filter (m: linked && m <= size) [ (2 * n) (2 * n + 1) (3 * n) ];
  node =
    n:
    derivation (
      {
        name = "n${toString n}";
        system = "x86_64-linux";
        builder = busybox;
        args = [ "sh" "-c" "echo ${toString n} ${salt} > $out" ];
        inputs = map (m: elemAt nodes (m - 1)) (below n);
      }
      // (if floating then addressing else { })
    );
  nodes = genList (index: node (index + 1)) size;
in
if slice != null then genList (n: elemAt nodes (100 * slice + n)) 100 else if linked then head nodes else nodes
