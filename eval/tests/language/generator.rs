//! Makes random programs from a seed. They are well typed, so that most of them have a value.

/// Forms of each type. A capital between `<` and `>` is a hole of that type, and `<#>` is any type.
/// `<P>` is a string without context. The variables `i`, `s`, `l` and `a` are always in scope.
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
/// Forms that have the type of their `<=>`.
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
/// Each list starts with this many forms that have no hole.
const LEAVES: usize = 5;

/// Optional attributes of a derivation. `<D>` is an earlier derivation.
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

pub(crate) struct Generator {
    state: u64,
    derivations: usize,
}

impl Generator {
    pub(crate) fn new(seed: u64) -> Self {
        Self { state: seed, derivations: 0 }
    }

    pub(crate) fn expression(&mut self) -> String {
        in_scope(&self.fill("toJSON [ <I> <B> <S> <L> <A> (getContext <S>) ]", '#', 4))
    }

    /// The paths of a small graph of derivations. A `.drv` path is a hash of its text.
    pub(crate) fn derivations(&mut self) -> String {
        let mut text = "let d0 = drv { };".to_owned();
        for index in 1..=6 {
            self.derivations = index;
            text += &format!(" d{index} = drv {{ name = \"p{index}-1.0\";");
            for choices in ATTRIBUTES {
                if let Some(form) = choices.get(self.below(2 * choices.len())) {
                    text += &self.fill(form, '#', 1);
                }
            }
            text += " };";
        }
        in_scope(&format!(
            "{text} in map (d: [ d.drvPath (toString d.all) ]) [ d1 d2 d3 d4 d5 d6 ]"
        ))
    }

    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % bound
    }

    fn fill(&mut self, form: &str, own: char, depth: usize) -> String {
        let (mut text, mut rest) = (String::new(), form);
        while let Some(start) =
            rest.as_bytes().windows(3).position(|hole| matches!(hole, [b'<', _, b'>']))
        {
            let kind = char::from(rest.as_bytes()[start + 1]);
            text += &rest[..start];
            text += &self.hole(if kind == '=' { own } else { kind }, depth);
            rest = &rest[start + 3..];
        }
        text + rest
    }

    fn hole(&mut self, kind: char, depth: usize) -> String {
        let forms = match kind {
            'I' => INTEGERS,
            'B' => BOOLEANS,
            'S' => STRINGS,
            'L' => LISTS,
            'A' => SETS,
            'P' => return format!("(unsafeDiscardStringContext {})", self.hole('S', depth)),
            'D' => return format!("d{}", self.below(self.derivations)),
            _ => {
                let kind = ['I', 'B', 'S', 'L', 'A'][self.below(5)];
                return self.hole(kind, depth);
            }
        };
        let forms = match depth {
            0 => &forms[..LEAVES],
            _ if self.below(4) == 0 => WRAPPERS,
            _ => forms,
        };
        let form = forms[self.below(forms.len())];
        self.fill(form, kind, depth.saturating_sub(1))
    }
}

fn in_scope(body: &str) -> String {
    format!("let i = 1; s = \"s\"; l = [ 5 6 ]; a = {{ b = 2; }}; in {body}")
}
