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

  # `mkOverride priority value` gives a priority to the value that a module assigns to an option. Of
  # all values for one option, only those with the lowest priority number take effect. The default
  # priority is 100.
  mkOverride = priority: content: {
    _type = "override";
    inherit priority content;
  };
  mkOptionDefault = mkOverride 1500;
  mkDefault = mkOverride 1000;
  mkForce = mkOverride 50;

  # `mkOrder key value` gives a sort key to the value that a module assigns to an option. If the
  # option is a list or lines of text, the values are joined in ascending order of their keys. The
  # default key is 1000.
  mkOrder = priority: content: {
    _type = "order";
    inherit priority content;
  };
  mkBefore = mkOrder 500;
  mkAfter = mkOrder 1500;
}
