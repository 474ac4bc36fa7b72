# A replacement for libfoo, for `--replace`. `old` is the original package.
{ old }: old.overrideAttrs { postPatch = "substituteInPlace foo.c --replace-fail plain patched"; }
