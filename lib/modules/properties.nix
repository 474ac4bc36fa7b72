# What modules are written with.
lib: rec {
  mkOption =
    {
      type ? lib.types.anything,
      default ? null,
      # What the reference shows for a default that depends on something.
      defaultText ? null,
      description ? null,
      example ? null,
      apply ? null,
      readOnly ? false,
      internal ? false,
      visible ? true,
    }@option:
    option // { _type = "option"; inherit type; };

  literalExpression = text: text;
  literalMD = text: text;

  mkEnableOption =
    what:
    mkOption {
      type = lib.types.bool;
      default = false;
      description = "Whether to enable ${what}.";
    };

  mkIf = condition: content: {
    _type = "if";
    inherit condition content;
  };

  mkMerge = contents: {
    _type = "merge";
    inherit contents;
  };

  # Of an option's definitions, only those with the lowest number count. A plain one has 100.
  mkOverride = priority: content: {
    _type = "override";
    inherit priority content;
  };
  mkOptionDefault = mkOverride 1500;
  mkDefault = mkOverride 1000;
  mkForce = mkOverride 50;

  # The definitions of a list or a text are joined from the lowest number on. A plain one has 1000.
  mkOrder = priority: content: {
    _type = "order";
    inherit priority content;
  };
  mkBefore = mkOrder 500;
  mkAfter = mkOrder 1500;
}
