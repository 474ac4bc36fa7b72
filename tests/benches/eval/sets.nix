# Making, updating and searching one set of `size` names, and as many small ones.
{ size }:
with builtins;
let
  large = listToAttrs (genList (n: { name = "key${toString n}"; value = n; }) size);
  records = mapAttrs (name: n: { inherit name n; a = 1; b = 2; } // { b = n; c.d = n; }) large;
  kept = removeAttrs (large // records) (genList (n: "key${toString (2 * n)}") (size / 2));
  groups = groupBy (record: toString (bitAnd record.n 255)) (attrValues records);
  visit = sum: name: sum + kept.${name}.c.d or 0 + (if records.${name} ? a then 1 else 0);
in
[
  (foldl' visit 0 (attrNames large))
  (length (attrNames (intersectAttrs kept large)))
  (zipAttrsWith (_: length) groups."7")
]
