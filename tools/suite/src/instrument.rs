//! Inserts coverage marks into preprocessed C: into each branch, or at the start of one function.
//!
//! A mark is an instruction that sets one byte of a shared array, so it shows that its place was reached.
//!
//! The branches are the same as for TestCov, the validator of the Test-Comp competition:
//!
//! - both outcomes of an `if`, except that an `else` which is followed by `if` is not itself a
//!   branch;
//! - the body of a `while` or a `for`;
//! - the code after any loop;
//! - each `case` and `default`;
//! - both outcomes of `?:`.
//!
//! Statements are recognised only by their keywords and brackets, so types and attributes do not
//! matter.

use crate::c_source::{COMPILE_TIME_KEYWORDS, CSource};

/// The symbol of the array in which the marks set their bytes.
pub(super) const COUNTERS_SYMBOL: &str = "__store_counters";
/// Statements and expressions that are nested more deeply are refused, to protect the stack.
const MAX_NESTING: usize = 2000;
/// The compiler evaluates a statement with one of these keywords itself, so that statement gets no mark.
const COMPILE_TIME_STATEMENT_KEYWORDS: [&[u8]; 4] =
    [b"static", b"typedef", b"_Static_assert", b"__label__"];

/// Returns the source with a mark in each branch, or `None` if it is not valid C or is nested too deeply.
pub(super) fn mark_branches(source: &CSource<'_>) -> Option<Vec<u8>> {
    let mut marker = BranchMarker { source, insertions: Vec::new(), mark_count: 0, depth: 0 };
    for function in &source.functions {
        marker.statement(function.body)?;
    }
    Some(apply_insertions(source.text, marker.insertions))
}

/// Returns the source, changed so that the function `name` sets mark 0 and then ends the program.
pub(super) fn mark_call(source: &CSource<'_>, name: &str) -> Vec<u8> {
    let code =
        format!("{{ extern void __store_stop(void); {} __store_stop(); }}", mark_statement(0));
    let definitions = source.functions.iter().filter(|function| function.name == name.as_bytes());
    let insertions = definitions.map(|function| Insertion {
        offset: source.tokens[function.body].end(),
        text: code.clone(),
    });
    apply_insertions(source.text, insertions.collect())
}

/// Returns the C statement for a mark.
///
/// It is inline assembly, so that it can be found again in the compiler's output. The compiler
/// drops unreachable code, and a mark that is missing from its output does not count towards the
/// coverage.
pub(super) fn mark_statement(number: usize) -> String {
    format!("__asm__ __volatile__(\"movb $1, {COUNTERS_SYMBOL}+{number}\");")
}

/// Text to insert at a byte offset of the source.
struct Insertion {
    offset: usize,
    text: String,
}

fn apply_insertions(source: &[u8], mut insertions: Vec<Insertion>) -> Vec<u8> {
    // The sort is stable, so insertions at one offset stay in the order in which they were made.
    insertions.sort_by_key(|insertion| insertion.offset);
    let mut result = Vec::new();
    let mut copied = 0;
    for Insertion { offset, text } in insertions {
        result.extend_from_slice(&source[copied..offset]);
        result.extend_from_slice(text.as_bytes());
        copied = offset;
    }
    result.extend_from_slice(&source[copied..]);
    result
}

/// A recursive-descent walk over statements, which collects the text to insert.
///
/// Its methods take the index of a construct's first token, and most return the index after its last token.
/// They return `None` if the code is not valid C, or is nested too deeply.
struct BranchMarker<'a> {
    source: &'a CSource<'a>,
    insertions: Vec<Insertion>,
    mark_count: usize,
    depth: usize,
}

/// Says whether the body of a statement is a branch, and so gets a mark.
#[derive(Clone, Copy, PartialEq)]
enum BodyKind {
    Branch,
    Unconditional,
}

impl BranchMarker<'_> {
    fn statement(&mut self, start: usize) -> Option<usize> {
        self.enter_nesting()?;
        let source = self.source;
        let position = self.labels(start)?;
        let end = match (source.text_at(position), source.text_at(position + 1)) {
            // A label may be the last thing in a block.
            (b"}", _) => position,
            (b"{", _) => self.block(position)?,
            (b"if", b"(") => self.if_statement(position)?,
            (b"switch", b"(") => {
                let body = self.bracketed_condition(position + 1)?;
                self.body(body, BodyKind::Unconditional)?
            }
            (b"while" | b"for", b"(") => {
                self.open_block_around_loop(position);
                let body = self.bracketed_condition(position + 1)?;
                let end = self.body(body, BodyKind::Branch)?;
                self.close_block_around_loop(end);
                end
            }
            (b"do", _) => {
                self.open_block_around_loop(position);
                let keyword = self.body(position + 1, BodyKind::Unconditional)?;
                self.expect(keyword, b"while")?;
                let semicolon = self.bracketed_condition(keyword + 1)?;
                self.expect(semicolon, b";")?;
                self.close_block_around_loop(semicolon + 1);
                semicolon + 1
            }
            _ => self.simple_statement(position)?,
        };
        self.depth -= 1;
        Some(end)
    }

    /// Walks the labels in front of a statement, and marks each `case` and `default`.
    fn labels(&mut self, mut position: usize) -> Option<usize> {
        let source = self.source;
        loop {
            match (source.text_at(position), source.text_at(position + 1)) {
                (b"case", _) | (b"default", b":") => {
                    let colon = self.find_label_colon(position)?;
                    self.insert_mark(source.tokens[colon].end(), "", "");
                    position = colon + 1;
                }
                (_, b":") if source.tokens[position].is_word() => position += 2,
                _ => return Some(position),
            }
        }
    }

    /// Finds the colon that ends a `case` label, whose value may itself contain `?:`.
    fn find_label_colon(&self, mut position: usize) -> Option<usize> {
        let mut open_conditionals = 0;
        loop {
            match self.source.text_at(position) {
                b":" if open_conditionals == 0 => return Some(position),
                b":" => open_conditionals -= 1,
                b"?" => open_conditionals += 1,
                b"}" => return None,
                _ => {}
            }
            position = self.source.skip_token(position)?;
        }
    }

    fn block(&mut self, opening: usize) -> Option<usize> {
        let closing = self.source.tokens[opening].partner;
        let mut position = opening + 1;
        while position < closing {
            position = self.non_empty_statement(position)?;
        }
        Some(closing + 1)
    }

    fn non_empty_statement(&mut self, start: usize) -> Option<usize> {
        self.statement(start).filter(|end| *end > start)
    }

    /// A chain of `else if` may have thousands of links, so this is a loop and not a recursion.
    fn if_statement(&mut self, mut keyword: usize) -> Option<usize> {
        loop {
            let body = self.bracketed_condition(keyword + 1)?;
            let end = self.body(body, BodyKind::Branch)?;
            if self.source.text_at(end) != b"else" {
                self.insert_mark(self.source.tokens[end - 1].end(), " else {", "}");
                return Some(end);
            }
            if self.source.text_at(end + 1) != b"if" {
                return self.body(end + 1, BodyKind::Branch);
            }
            keyword = end + 1;
        }
    }

    /// Walks a statement that is the body of another, and puts braces around it so that it can hold marks.
    fn body(&mut self, start: usize, kind: BodyKind) -> Option<usize> {
        let offset = self.source.tokens.get(start.checked_sub(1)?)?.end();
        if kind == BodyKind::Branch {
            self.insert_mark(offset, "{", "");
        } else {
            self.insert(offset, "{");
        }
        let end = self.non_empty_statement(start)?;
        self.insert(self.source.tokens[end - 1].end(), "}");
        Some(end)
    }

    /// Opens the block that holds a loop and the mark after it. The brace goes right after the previous token,
    /// because nothing may come between a loop and its `#pragma`.
    fn open_block_around_loop(&mut self, keyword: usize) {
        self.insert(self.source.tokens[keyword - 1].end(), "{");
    }

    fn close_block_around_loop(&mut self, end: usize) {
        self.insert_mark(self.source.tokens[end - 1].end(), "", "}");
    }

    /// Walks the brackets after `if`, `switch`, `while` or `for`.
    fn bracketed_condition(&mut self, opening: usize) -> Option<usize> {
        self.expect(opening, b"(")?;
        let closing = self.source.tokens[opening].partner;
        self.expression(opening + 1, closing, false)?;
        Some(closing + 1)
    }

    /// Walks an expression statement, a declaration, a jump, or the definition of a nested function.
    fn simple_statement(&mut self, start: usize) -> Option<usize> {
        let source = self.source;
        let mut position = start;
        let mut is_compile_time = false;
        while !matches!(source.text_at(position), b";" | b"}") {
            is_compile_time |= COMPILE_TIME_STATEMENT_KEYWORDS.contains(&source.text_at(position));
            if self.opens_nested_function(start, position) {
                return self.statement(position);
            }
            position = source.skip_token(position)?;
        }
        if !is_compile_time {
            self.expression(start, position, false)?;
        }
        Some(if source.text_at(position) == b";" { position + 1 } else { position })
    }

    /// Whether the token at `position` is the `{` in `TYPE NAME(…) {`, within the statement from `start`.
    fn opens_nested_function(&self, start: usize, position: usize) -> bool {
        let source = self.source;
        if position == start
            || source.text_at(position) != b"{"
            || source.text_before(position) != b")"
        {
            return false;
        }
        let parameters = source.tokens[position - 1].partner;
        if parameters <= start + 1 {
            return false;
        }
        // Otherwise the braces may be a compound literal, as in `return (T){…}`.
        let name = &source.tokens[parameters - 1];
        name.is_word() && name.text != b"return" && !COMPILE_TIME_KEYWORDS.contains(&name.text)
    }

    /// Marks each `?:` among the tokens from `position` up to `end`.
    ///
    /// `may_need_constant` is true where C may require a constant expression, as in the size of an array. A
    /// constant condition gets no marks there.
    fn expression(
        &mut self,
        mut position: usize,
        end: usize,
        may_need_constant: bool,
    ) -> Option<()> {
        self.enter_nesting()?;
        let source = self.source;
        let mut condition_start = position;
        while position < end {
            let token = &source.tokens[position];
            let previous = source.text_before(position);
            let next = source.text_at(position + 1);
            match token.text {
                // This is GNU C's statement expression, `({ … })`.
                b"(" if next == b"{" => _ = self.statement(position + 1)?,
                b"(" if COMPILE_TIME_KEYWORDS.contains(&previous) => {}
                b"{" if source.opens_type_body(position) => {}
                b"(" | b"[" | b"{" => {
                    let is_constant_context =
                        token.text == b"[" || previous == b"__builtin_choose_expr";
                    self.expression(
                        position + 1,
                        token.partner,
                        may_need_constant || is_constant_context,
                    )?;
                }
                // GNU C's `a ?: b` needs the value of its condition, which the marks would replace.
                b"?" if next == b":" => {}
                b"?" if may_need_constant
                    && source.is_constant_expression(condition_start, position) => {}
                b"?" => {
                    // Both marks go into the condition, so that the type of the result stays the same.
                    self.insert(source.tokens[condition_start].start, "((");
                    self.insert_mark(token.start, ") ? ({", "1; })");
                    self.insert_mark(token.start, " : ({", "0; }))");
                }
                _ => {}
            }
            // These tokens bind less tightly than `?`, so a condition can only start after them.
            if matches!(
                token.text,
                b"?" | b":" | b"," | b";" | b"=" | b"<<=" | b">>=" | b"return" | b"goto"
            ) {
                condition_start = position + 1;
            }
            position = source.skip_token(position)?;
        }
        self.depth -= 1;
        Some(())
    }

    fn enter_nesting(&mut self) -> Option<()> {
        self.depth += 1;
        (self.depth < MAX_NESTING).then_some(())
    }

    fn expect(&self, position: usize, text: &[u8]) -> Option<()> {
        (self.source.text_at(position) == text).then_some(())
    }

    fn insert(&mut self, offset: usize, text: &str) {
        self.insertions.push(Insertion { offset, text: text.to_owned() });
    }

    /// Inserts a new mark between the texts `before` and `after`.
    fn insert_mark(&mut self, offset: usize, before: &str, after: &str) {
        let text = format!("{before}{}{after}", mark_statement(self.mark_count));
        self.insertions.push(Insertion { offset, text });
        self.mark_count += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn instrument(text: &str) -> Option<Vec<u8>> {
        mark_branches(&CSource::parse(text.as_bytes())?)
    }

    /// In `expected`, each `@` stands for a mark.
    #[track_caller]
    fn check(source: &str, expected: &str) {
        let mut marked = String::from_utf8(instrument(source).unwrap()).unwrap();
        for number in 0..20 {
            marked = marked.replace(&mark_statement(number), "@");
        }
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
    fn only_conditions_that_are_evaluated_at_run_time_get_marks() {
        check(
            "f() { a += b <= c ? 1 : 2; }",
            "f() { a += ((b <= c ) ? ({@1; }) : ({@0; }))? 1 : 2; }",
        );
        let constant = "enum { A }; int g = 1 ? 2 : 3; f() { static int s = A ? 1 : 2; int a[A > sizeof(x) ? 1 : 2] = { b ?: 1 }; struct s { int i : A ? 1 : 2; } t; }";
        check(constant, constant);
    }

    #[test]
    fn an_incomplete_statement_is_refused_and_does_not_extend_beyond_its_block() {
        let texts = [
            "f() { { case } a: ; }",
            "f() { { do ; } (a); }",
            "f() { do ; while (a) b; }",
            "f() { ( ]; }",
        ];
        for text in texts {
            assert_eq!(instrument(text), None, "{text}");
        }
        let bare_sizeof = "f() { a[(sizeof) ? 1 : 2]; }";
        check(bare_sizeof, bare_sizeof);
    }

    #[test]
    fn random_tokens_are_refused_or_marked_without_a_panic() {
        let pieces = [
            "if", "else", "do", "while", "for", "switch", "case", "default", "enum", "sizeof", "a",
            "?", ":", ";", "=", "(a)", "{}", "[a?a:a]", "({;})", "{a:}",
        ];
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut random_code = || {
                let chosen = (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]);
                chosen.collect::<Vec<_>>().join(" ")
            };
            let text = format!("{} f() {{ {} }} {}", random_code(), random_code(), random_code());
            assert!(instrument(&text).is_none_or(|marked| marked.len() >= text.len()), "{text}");
        }
    }

    #[test]
    fn very_deep_nesting_is_refused() {
        let text = format!("f() {{ {} ; }}", "if (a) ".repeat(MAX_NESTING));
        let worker = thread::Builder::new().stack_size(64 << 20).spawn(move || instrument(&text));
        assert_eq!(worker.unwrap().join().unwrap(), None);
    }
}
