# The part of `lib` with which modules declare options, and make definitions conditional or prioritised.
# merge.nix interprets the `_type` of the sets that these functions return.
lib: rec {
  # Declares an option.
  mkOption =
    {
      type ? lib.types.anything,
      default ? null,
      # The text that the option reference shows in place of a default that is computed.
      defaultText ? null,
      description ? null,
      example ? null,
      apply ? null,
      readOnly ? false,
      internal ? false,
      visible ? true,
    }@option:
    option
    // {
      _type = "option";
      inherit type;
    };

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

  # Gives a definition a priority. Only an option's definitions with the lowest priority take effect. The default priority is 100.
  mkOverride = priority: content: {
    _type = "override";
    inherit priority content;
  };
  mkOptionDefault = mkOverride 1500;
  mkDefault = mkOverride 1000;
  mkForce = mkOverride 50;

  # Gives a definition a sort key. The definitions of a list or of lines are joined in ascending order. The default key is 1000.
  mkOrder = priority: content: {
    _type = "order";
    inherit priority content;
  };
  mkBefore = mkOrder 500;
  mkAfter = mkOrder 1500;
}
