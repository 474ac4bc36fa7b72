{ old }: old.overrideAttrs { postPatch = "substituteInPlace foo.c --replace-fail plain patched"; }
