# Mapping, filtering, sorting and folding `size` numbers.
{ size }:
with builtins;
let
  numbers = genList (n: bitAnd (n * 2654435761) 1048575) size;
  sorted = sort (a: b: a < b) numbers;
  pairs = concatMap (n: [ n (n + 1) ]) (filter (n: bitAnd n 1 == 0) sorted);
  halves = partition (n: n < 524288) (map (n: n / 2 + 262144) (pairs ++ numbers));
in
[
  (foldl' (sum: n: sum + n) 0 halves.right)
  (length (concatLists [ halves.wrong sorted ]))
  (elemAt sorted (size / 2))
  (all (n: n >= 0) pairs)
]
