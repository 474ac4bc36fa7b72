//! Puts a mark in each branch of preprocessed C, or at the start of one function.
//!
//! The branches are TestCov's: both ways of an `if`, of which `else if` is none, the body of a `while`
//! or a `for`, what follows any loop, each `case` and `default`, and both ways of a `?:`. Statements
//! are found by their keywords and brackets alone, so no dialect's types or attributes matter.

use super::source::{NOT_RUN, Source};

/// The symbol from which the marks are counted.
pub(super) const COUNTERS: &str = "__store_counters";
/// Of statements within statements.
const DEPTH_LIMIT: usize = 2000;
/// What has one of these at its top is worked out by the compiler.
const CONSTANT: [&[u8]; 4] = [b"static", b"typedef", b"_Static_assert", b"__label__"];

/// Is done with its source from start to end, so its additions are in order but for the starts of
/// conditions.
struct Marker<'a> {
    source: &'a Source<'a>,
    additions: Vec<(usize, String)>,
    marks: usize,
    depth: usize,
}

/// `None` if it is not C, or nests too deeply.
pub(super) fn with_branches(source: &Source<'_>) -> Option<Vec<u8>> {
    let mut marker = Marker { source, additions: Vec::new(), marks: 0, depth: 0 };
    source.functions.iter().try_for_each(|(_, body)| marker.statement(*body).map(drop))?;
    Some(with(source, marker.additions))
}

/// The function ends the program.
pub(super) fn with_call(source: &Source<'_>, name: &str) -> Vec<u8> {
    let bodies = source.functions.iter().filter(|it| it.0 == name.as_bytes());
    let exit = format!("{{ extern void __store_stop(void); {} __store_stop(); }}", mark(0));
    with(source, bodies.map(|(_, body)| (source.tokens[*body].end(), exit.clone())).collect())
}

fn with(source: &Source<'_>, mut additions: Vec<(usize, String)>) -> Vec<u8> {
    additions.sort_by_key(|it| it.0);
    let (mut text, mut done) = (Vec::new(), 0);
    for (at, addition) in additions {
        text.extend_from_slice(&source.text[std::mem::replace(&mut done, at)..at]);
        text.extend_from_slice(addition.as_bytes());
    }
    [&text, &source.text[done..]].concat()
}

impl Marker<'_> {
    /// Gives the position after it.
    fn statement(&mut self, mut at: usize) -> Option<usize> {
        self.depth += 1;
        let source = Some(self.source).filter(|_| self.depth < DEPTH_LIMIT)?;
        let end = loop {
            match (source.word(at), source.word(at + 1)) {
                (b"case", _) | (b"default", b":") => {
                    at = self.end_of_label(at)?;
                    self.mark(source.tokens[at].end(), "", "");
                    at += 1;
                }
                (_, b":") if source.tokens[at].is_word() => at += 2,
                (b"}", _) => break at,
                (b"{", _) => {
                    let (end, mut next) = (source.tokens[at].partner, at + 1);
                    while next < end {
                        next = Some(self.statement(next)?).filter(|it| *it > next)?;
                    }
                    break end + 1;
                }
                (b"if", b"(") => break self.choice(at)?,
                (b"switch", b"(") => {
                    let body = self.head(at + 1)?;
                    break self.braced(body, false)?;
                }
                (b"while" | b"for", b"(") => {
                    self.open_loop(at);
                    let body = self.head(at + 1)?;
                    let end = self.braced(body, true)?;
                    self.mark(source.tokens[end - 1].end(), "", "}");
                    break end;
                }
                (b"do", _) => {
                    self.open_loop(at);
                    let keyword =
                        self.braced(at + 1, false).filter(|it| source.word(*it) == b"while")?;
                    let end = self.head(keyword + 1).filter(|it| source.word(*it) == b";")?;
                    self.mark(source.tokens[end].end(), "", "}");
                    break end + 1;
                }
                _ => break self.plain(at)?,
            }
        };
        self.depth -= 1;
        Some(end)
    }

    /// A chain of `else if` may have thousands of links, so it is no recursion.
    fn choice(&mut self, mut at: usize) -> Option<usize> {
        loop {
            let body = self.head(at + 1)?;
            let end = self.braced(body, true)?;
            match (self.source.word(end), self.source.word(end + 1)) {
                (b"else", b"if") => at = end + 1,
                (b"else", _) => return self.braced(end + 1, true),
                _ => {
                    self.mark(self.source.tokens[end - 1].end(), " else {", "}");
                    return Some(end);
                }
            }
        }
    }

    /// A statement that is the body of another.
    fn braced(&mut self, at: usize, is_branch: bool) -> Option<usize> {
        let start = self.source.tokens.get(at.checked_sub(1)?)?.end();
        if is_branch {
            self.mark(start, "{", "")
        } else {
            self.add(start, "{")
        }
        let end = Some(self.statement(at)?).filter(|it| *it > at)?;
        self.add(self.source.tokens[end - 1].end(), "}");
        Some(end)
    }

    /// Right after the token before it, since nothing may come between a loop and its pragma.
    fn open_loop(&mut self, at: usize) {
        self.add(self.source.tokens[at - 1].end(), "{");
    }

    /// The brackets after a keyword.
    fn head(&mut self, at: usize) -> Option<usize> {
        let end = self.source.tokens.get(at).filter(|it| it.text == b"(")?.partner;
        self.expression(at + 1, end, false).map(|()| end + 1)
    }

    /// An expression, a declaration, a jump, or a function within a function.
    fn plain(&mut self, start: usize) -> Option<usize> {
        let (source, mut at, mut is_constant) = (self.source, start, false);
        while !matches!(source.word(at), b";" | b"}") {
            is_constant |= CONSTANT.contains(&source.word(at));
            let is_call = source.word(at.wrapping_sub(1)) == b")" && at > start && {
                let name = source.tokens[at - 1].partner.wrapping_sub(1);
                name > start
                    && name < at
                    && source.tokens[name].is_word()
                    && !NOT_RUN.contains(&source.word(name))
                    && !matches!(source.word(name), b"return")
            };
            if source.word(at) == b"{" && is_call {
                return self.statement(at);
            }
            at = source.tokens.get(at)?.partner.max(at) + 1;
        }
        if !is_constant {
            self.expression(start, at, false)?;
        }
        Some(at + usize::from(source.word(at) == b";"))
    }

    /// A mark goes in the condition, so that the type of the whole stays what it is. With `in_size`, a
    /// condition that the compiler may need to know is left alone.
    fn expression(&mut self, mut at: usize, end: usize, in_size: bool) -> Option<()> {
        self.depth += 1;
        let (source, mut condition) = (Some(self.source).filter(|_| self.depth < DEPTH_LIMIT)?, at);
        while at < end {
            let (token, before) = (&source.tokens[at], source.word(at.wrapping_sub(1)));
            match token.text {
                b"(" if source.word(at + 1) == b"{" => drop(self.statement(at + 1)?),
                b"(" if NOT_RUN.contains(&before) => {}
                b"{" if source.is_body_of_type(at) => {}
                b"(" | b"[" | b"{" => {
                    let in_size =
                        in_size || token.text == b"[" || before == b"__builtin_choose_expr";
                    self.expression(at + 1, token.partner, in_size)?;
                }
                b"?" if source.word(at + 1) == b":"
                    || in_size && source.is_constant(condition, at) => {}
                b"?" => {
                    self.add(source.tokens[condition].start, "((");
                    self.mark(token.start, ") ? ({", "1; })");
                    self.mark(token.start, " : ({", "0; }))");
                }
                _ => {}
            }
            if matches!(
                token.text,
                b"?" | b":" | b"," | b";" | b"=" | b"<<=" | b">>=" | b"return" | b"goto"
            ) {
                condition = at + 1;
            }
            at = token.partner.max(at) + 1;
        }
        self.depth -= 1;
        Some(())
    }

    /// The colon of a `case`, whose value may have colons too.
    fn end_of_label(&self, mut at: usize) -> Option<usize> {
        let mut open = 0;
        loop {
            match self.source.word(at) {
                b":" if open == 0 => return Some(at),
                b":" => open -= 1,
                b"?" => open += 1,
                b"}" => return None,
                _ => {}
            }
            at = self.source.tokens.get(at)?.partner.max(at) + 1;
        }
    }

    fn add(&mut self, at: usize, text: &str) {
        self.additions.push((at, text.to_owned()));
    }

    fn mark(&mut self, at: usize, before: &str, after: &str) {
        self.additions.push((at, format!("{before}{}{after}", mark(self.marks))));
        self.marks += 1;
    }
}

/// As assembly it can be found in what the compiler has made, which has no mark of unreachable code.
pub(super) fn mark(number: usize) -> String {
    format!("__asm__ __volatile__(\"movb $1, {COUNTERS}+{number}\");")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(source: &str, expected: &str) {
        let marked = Source::new(source.as_bytes()).and_then(|it| with_branches(&it)).unwrap();
        let marked = (0..20)
            .fold(String::from_utf8(marked).unwrap(), |text, it| text.replace(&mark(it), "@"));
        assert_eq!(marked, expected);
    }

    #[test]
    fn statements_get_braces_and_marks() {
        check("f() { if (a) b; }", "f() { if (a){@ b;} else {@} }");
        check(
            "f() { if (a) if (b) c; else d; }",
            "f() { if (a){@ if (b){@ c;} else{@ d;}} else {@} }",
        );
        check("f(a) int a; { do x: ; while (a); }", "f(a) int a; {{ do{ x: ;} while (a);@} }");
        check(
            "f() { switch (a) case 1 ? 2 : 3: default: b; }",
            "f() { switch (a){ case 1 ? 2 : 3:@ default:@ b;} }",
        );
        check(
            "int (*f(void))[2] { for (;;) \"}\"; }",
            "int (*f(void))[2] {{ for (;;){@ \"}\";}@} }",
        );
    }

    #[test]
    fn a_pragma_stays_with_its_loop() {
        check(
            "f() { if (a) b;\n#pragma GCC unroll 4\nwhile (a) b; }",
            "f() { if (a){@ b;} else {@}{\n#pragma GCC unroll 4\nwhile (a){@ b;}@} }",
        );
    }

    #[test]
    fn only_conditions_that_are_run_get_marks() {
        check(
            "f() { a += b <= c ? 1 : 2; }",
            "f() { a += ((b <= c ) ? ({@1; }) : ({@0; }))? 1 : 2; }",
        );
        let constant = "enum { A }; int g = 1 ? 2 : 3; f() { static int s = A ? 1 : 2; int a[A > sizeof(x) ? 1 : 2] = { b ?: 1 }; struct s { int i : A ? 1 : 2; } t; }";
        check(constant, constant);
    }

    #[test]
    fn a_statement_that_is_cut_short_takes_nothing_from_beyond_its_block() {
        let texts = [
            "f() { { case } a: ; }",
            "f() { { do ; } (a); }",
            "f() { do ; while (a) b; }",
            "f() { ( ]; }",
        ];
        for text in texts {
            assert_eq!(
                Source::new(text.as_bytes()).and_then(|it| with_branches(&it)),
                None,
                "{text}"
            );
        }
        let bare = "f() { a[(sizeof) ? 1 : 2]; }";
        check(bare, bare);
    }

    #[test]
    fn nonsense_is_refused_or_marked_and_never_panics() {
        let words = [
            "if", "else", "do", "while", "for", "switch", "case", "default", "enum", "sizeof", "a",
            "?", ":", ";", "=", "(a)", "{}", "[a?a:a]", "({;})", "{a:}",
        ];
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut soup = || {
                Vec::from_iter((0..random.usize(..7)).map(|_| words[random.usize(..words.len())]))
                    .join(" ")
            };
            let text = format!("{} f() {{ {} }} {}", soup(), soup(), soup());
            let marked = with_branches(&Source::new(text.as_bytes()).unwrap());
            assert!(marked.is_none_or(|it| it.len() >= text.len()), "{text}");
        }
        let deep = format!("f() {{ {} ; }}", "if (a) ".repeat(DEPTH_LIMIT));
        let refuse = move || with_branches(&Source::new(deep.as_bytes()).unwrap()).is_none();
        assert!(
            std::thread::Builder::new().stack_size(64 << 20).spawn(refuse).unwrap().join().unwrap()
        );
    }
}
