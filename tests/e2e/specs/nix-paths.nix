# Three derivations whose output paths must equal those that Nix gives them, in nix-paths.txt: an
# input-addressed one, a content-addressed one, and one that depends on the content-addressed one.
let
  make = name: script: more: derivation ({ inherit name; system = "x86_64-linux"; builder = "/bin/sh"; args = [ "-c" script ]; PATH = "/usr/bin"; } // more);
  plain = make "plain" "echo plain > $out" { };
  floating = make "floating" "mkdir $out; echo $out > $out/self; ln -s $out/self $out/link; echo ${plain} > $out/input; echo $out > $dev" {
    __contentAddressed = true;
    outputHashAlgo = "sha256";
    outputHashMode = "recursive";
    outputs = [ "out" "dev" ];
  };
in
[ plain floating (make "deferred" "cat ${floating}/input > $out" { }) ]
