//! Generates random Nix programs from a seed, for the garbage collector's property test and for the
//! comparison with a real Nix. The programs are well typed, so most of them evaluate without an
//! error.
//!
//! A program is built from templates. A template has holes, each of which is filled with another
//! template of the right type:
//!
//! | Hole | Filled with |
//! |---|---|
//! | `<I>`, `<B>`, `<S>`, `<L>`, `<A>` | An integer, a Boolean, a string, a list of integers, a set of integers |
//! | `<P>` | A string without context |
//! | `<#>` | A value of any type |
//! | `<=>` | A value of the type that the enclosing template must have |
//! | `<D>` | An earlier derivation |
//!
//! The variables `i`, `s`, `l` and `a` are always in scope, with the types that their letters
//! suggest.

/// The templates for an integer. The next four lists have the templates for the other types.
const INTEGERS: &[&str] = &[
    "0",
    "7",
    "(-3)",
    "i",
    "1152921504606846975",
    "(<I> + <I>)",
    "(<I> - <I>)",
    "(<I> * 3)",
    "(<I> / 2)",
    "(length <L>)",
    "(stringLength <S>)",
    "(bitXor <I> <I>)",
    "(foldl' (i: j: <I> + j) <I> <L>)",
    "(<A>.a or <I>)",
    "(<A>.${toString <I>} or i)",
    "(compareVersions <P> <P>)",
    "(floor (<I> / 2.5))",
    "(let go = n: i: if n < 1 then i else go (n - 1) <I>; in go 3 <I>)",
];
const BOOLEANS: &[&str] = &[
    "true",
    "false",
    "(i < 3)",
    "(s == \"\")",
    "(l != [ ])",
    "(<#> == <#>)",
    "(<I> <= <I>)",
    "(<S> > <S>)",
    "(<L> < <L>)",
    "(!<B> || <B> && <B>)",
    "(<B> -> <B>)",
    "(<A> ? b)",
    "(elem <I> <L>)",
    "(any (i: <B>) <L>)",
    "(all (i: <B>) <L>)",
    "(hasContext <S>)",
    "(isString <#>)",
    "(tryEval (assert <B>; <I>)).success",
];
const STRINGS: &[&str] = &[
    "\"\"",
    "\"1.2-pre\"",
    "s",
    "\"a/b\\n\\\"\\\\$\\t é\"",
    "''\n   a\n  ''$ b\n ''",
    "\"x${<S>}y${<S>}\"",
    "(<S> + <S>)",
    "''\n  ${<S>}\n    z''",
    "(toString [ <I> <L> <B> null 0.5 ])",
    "(toJSON <#>)",
    "(typeOf <#>)",
    "(concatStringsSep <S> (map toString <L>))",
    "(replaceStrings [ \"a\" \"1\" ] [ <S> \"\" ] <S>)",
    "(substring 0 1 <S>)",
    "(baseNameOf <S>)",
    "(dirOf <S>)",
    "(hashString \"sha1\" <S>)",
    "(toXML <#>)",
    "(toFile \"f\" <P>)",
    "(toJSON (split \"([a-c]+)|-\" <S>))",
    "(toJSON (attrNames <A>))",
];
const LISTS: &[&str] = &[
    "[ ]",
    "[ 3 1 2 ]",
    "l",
    "[ i ]",
    "[ i i ]",
    "[ <I> <I> ]",
    "(<L> ++ <L> ++ <L>)",
    "(map (i: <I>) <L>)",
    "(filter (i: <B>) <L>)",
    "(genList (i: <I>) 3)",
    "(sort lessThan <L>)",
    "(sort (x: y: x > y) <L>)",
    "(concatMap (i: <L>) <L>)",
    "(attrValues <A>)",
    "(catAttrs \"a\" [ <A> <A> ])",
    "(partition (i: <B>) <L>).wrong",
];
const SETS: &[&str] = &[
    "{ }",
    "{ a = 1; }",
    "a",
    "{ b = i; }",
    "{ c = 2; a = i; }",
    "{ a = <I>; b = <I>; }",
    "(<A> // <A>)",
    "(rec { b = i; i = 2; c = <I>; })",
    "{ inherit i; inherit ({ a = 0; } // <A>) a; }",
    "{ ${<P>} = <I>; z = 0; }",
    "(mapAttrs (s: i: <I>) <A>)",
    "(removeAttrs <A> [ \"a\" <P> ])",
    "(intersectAttrs <A> <A>)",
    "(listToAttrs (map (i: { name = <P>; value = <I>; }) <L>))",
    "(zipAttrsWith (s: l: <I>) [ <A> <A> ])",
    "(mapAttrs (_: length) (groupBy (i: <P>) <L>))",
    "(fromJSON (unsafeDiscardStringContext (toJSON <A>)))",
];
/// Templates that fit any type, because they evaluate to their `<=>`.
const WRAPPERS: &[&str] = &[
    "(if <B> then <=> else <=>)",
    "(let i = j; j = 4; in <=>)",
    "((i: s: l: <=>) <I> <S> <L>)",
    "(({ i ? b, b ? 5, ... }@a: <=>) <A>)",
    "(with <A>; with { w = <=>; }; w)",
    "(seq <#> <=>)",
    "(let f = l: a: <=>; g = f <L>; in g <A>)",
    "({ __functor = _: s: <=>; } <S>)",
    "{ x.y = <=>; x.z = throw \"\"; }.x.y",
];
/// The list for each type starts with this many templates that have no hole.
const LEAF_COUNT: usize = 5;

/// Groups of optional attributes for a derivation. At most one entry of each group is used.
const ATTRIBUTES: &[&[&str]] = &[
    &[
        "outputs = [ \"out\" \"dev\" ];",
        "outputs = [ \"lib\" \"out\" \"a\" ];",
        "outputHash = hashString \"sha256\" <S>; outputHashAlgo = \"sha256\";",
        "outputHash = \"sha512:\" + hashString \"sha512\" <S>;",
    ],
    &["__contentAddressed = <B>;"],
    &["outputHashMode = \"recursive\";", "outputHashMode = \"flat\";"],
    &["__structuredAttrs = <B>;"],
    &["__ignoreNulls = <B>; nothing = null;"],
    &["args = [ <S> <I> <L> <D> (placeholder \"out\") ];"],
    &["inputs = [ <D> <D>.all ];", "inputs = \"${<D>}/bin:${<D>.out}\";"],
    &["deep = <D>.drvPath;", "shallow = unsafeDiscardOutputDependency <D>.drvPath;"],
    &["text = <S>;", "\"odd name\" = [ <B> 1.5 [ ] <S> ];"],
];

/// A source of random programs. One seed always gives the same programs.
pub(crate) struct ProgramGenerator {
    /// The state of a linear congruential random number generator.
    state: u64,
    /// How many derivations a `<D>` can choose from.
    derivation_count: usize,
}

impl ProgramGenerator {
    pub(crate) fn new(seed: u64) -> Self {
        Self { state: seed, derivation_count: 0 }
    }

    /// Returns a program that converts one value of each type to JSON.
    pub(crate) fn expression(&mut self) -> String {
        with_variables(&self.fill("toJSON [ <I> <B> <S> <L> <A> (getContext <S>) ]", '#', 4))
    }

    /// Returns a program that lists the paths of a small graph of derivations. A `.drv` path is a
    /// hash of the file's text, so equal paths mean equal derivations.
    pub(crate) fn derivations(&mut self) -> String {
        let mut text = "let d0 = drv { };".to_owned();
        for index in 1..=6 {
            self.derivation_count = index;
            text += &format!(" d{index} = drv {{ name = \"p{index}-1.0\";");
            for choices in ATTRIBUTES {
                if let Some(template) = choices.get(self.random_below(2 * choices.len())) {
                    text += &self.fill(template, '#', 1);
                }
            }
            text += " };";
        }
        with_variables(&format!(
            "{text} in map (d: [ d.drvPath (toString d.all) ]) [ d1 d2 d3 d4 d5 d6 ]"
        ))
    }

    fn random_below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % bound
    }

    /// Fills the holes of a template. `own_kind` is the type letter that `<=>` stands for.
    fn fill(&mut self, template: &str, own_kind: char, depth: usize) -> String {
        let mut text = String::new();
        let mut rest = template;
        while let Some(start) =
            rest.as_bytes().windows(3).position(|window| matches!(window, [b'<', _, b'>']))
        {
            let kind = char::from(rest.as_bytes()[start + 1]);
            text += &rest[..start];
            text += &self.fill_hole(if kind == '=' { own_kind } else { kind }, depth);
            rest = &rest[start + 3..];
        }
        text + rest
    }

    /// Returns an expression for the hole with the letter `kind`, nested at most `depth` levels
    /// deep.
    fn fill_hole(&mut self, kind: char, depth: usize) -> String {
        let templates = match kind {
            'I' => INTEGERS,
            'B' => BOOLEANS,
            'S' => STRINGS,
            'L' => LISTS,
            'A' => SETS,
            'P' => return format!("(unsafeDiscardStringContext {})", self.fill_hole('S', depth)),
            'D' => return format!("d{}", self.random_below(self.derivation_count)),
            _ => {
                let kind = ['I', 'B', 'S', 'L', 'A'][self.random_below(5)];
                return self.fill_hole(kind, depth);
            }
        };
        let templates = match depth {
            0 => &templates[..LEAF_COUNT],
            _ if self.random_below(4) == 0 => WRAPPERS,
            _ => templates,
        };
        let template = templates[self.random_below(templates.len())];
        self.fill(template, kind, depth.saturating_sub(1))
    }
}

fn with_variables(body: &str) -> String {
    format!("let i = 1; s = \"s\"; l = [ 5 6 ]; a = {{ b = 2; }}; in {body}")
}
