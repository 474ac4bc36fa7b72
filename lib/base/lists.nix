# The part of `lib` that works on lists.
lib: rec {
  inherit (builtins)
    all
    any
    concatLists
    concatMap
    elem
    elemAt
    filter
    foldl'
    genList
    head
    length
    sort
    tail
    ;

  optional = condition: item: if condition then [ item ] else [ ];
  optionals = condition: items: if condition then items else [ ];
  singleton = item: [ item ];
  toList = value: if builtins.isList value then value else [ value ];
  flatten = value: if builtins.isList value then concatMap flatten value else [ value ];
  last = items: elemAt items (length items - 1);
  range = first: final: if first > final then [ ] else genList (n: first + n) (final - first + 1);
  imap0 = function: items: genList (n: function n (elemAt items n)) (length items);
  imap1 = function: imap0 (n: function (n + 1));
  unique = foldl' (seen: item: if elem item seen then seen else seen ++ [ item ]) [ ];
  init = items: take (length items - 1) items;
  take = count: items: genList (elemAt items) (min count (length items));
  drop = count: items: genList (n: elemAt items (n + count)) (max 0 (length items - count));
  sublist =
    start: count: items:
    take count (drop start items);
  remove = unwanted: filter (item: item != unwanted);
  count = predicate: items: length (filter predicate items);
  findFirst =
    predicate: fallback: items:
    head (filter predicate items ++ [ fallback ]);
  forEach = items: function: map function items;
  reverseList = items: genList (n: elemAt items (length items - n - 1)) (length items);
  min = a: b: if a < b then a else b;
  max = a: b: if a < b then b else a;
}
