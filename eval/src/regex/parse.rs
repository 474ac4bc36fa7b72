//! Parses a POSIX extended regular expression, and compiles it to the matcher's instructions in the
//! same pass. An error is a phrase that completes "invalid regular expression '…': ".

use bstr::ByteSlice;

use super::{ByteSet, Instruction, Regex, first_bytes};

const MAX_INSTRUCTIONS: usize = 200_000;
const MAX_NESTING: usize = 500;
const TOO_LARGE: &str = "the pattern is too large";

/// An error says what is wrong with the pattern.
type Result<T> = std::result::Result<T, &'static str>;
/// The instructions for a pattern, or for a part of one.
type RegexProgram = Vec<Instruction>;

/// Compiles a pattern. The caller still has to number the forks (the instructions at which matching
/// can go two ways), and to compute `first_bytes` (the bytes that a match can start with).
pub(super) fn parse(pattern: &[u8]) -> Result<Regex> {
    let mut parser = RegexParser { rest: pattern, sets: Vec::new(), groups: 0 };
    let mut program = parser.alternatives(0)?;
    if !parser.rest.is_empty() {
        return Err("a ')' has no '('");
    }
    program.push(Instruction::Accept);
    Ok(Regex { program, sets: parser.sets, groups: parser.groups, forks: 0, first_bytes: None })
}

/// The state of parsing one pattern.
struct RegexParser<'a> {
    /// The part of the pattern that is not parsed yet.
    rest: &'a [u8],
    sets: Vec<ByteSet>,
    groups: usize,
}

fn fork(target: usize, greedy: bool) -> Instruction {
    Instruction::Fork { target: target as i32, greedy, number: 0 }
}

impl RegexParser<'_> {
    /// Consumes `text` if it comes next.
    fn accept(&mut self, text: &[u8]) -> bool {
        let Some(rest) = self.rest.strip_prefix(text) else { return false };
        self.rest = rest;
        true
    }

    /// Parses `a|b|…`. `nesting` is the number of enclosing groups.
    fn alternatives(&mut self, nesting: usize) -> Result<RegexProgram> {
        if nesting > MAX_NESTING {
            return Err("its groups are nested too deeply");
        }
        let mut program = RegexProgram::new();
        let mut exits = Vec::new();
        loop {
            let sequence = self.sequence(nesting)?;
            if program.len() + sequence.len() > MAX_INSTRUCTIONS {
                return Err(TOO_LARGE);
            }
            if !self.accept(b"|") {
                program.extend(sequence);
                for exit in exits {
                    program[exit] = Instruction::Jump((program.len() - exit) as i32);
                }
                return Ok(program);
            }
            program.push(fork(sequence.len() + 2, false));
            program.extend(sequence);
            exits.push(program.len());
            program.push(Instruction::Jump(0));
        }
    }

    /// Parses atoms and their quantifiers, up to the next `|` or `)`.
    fn sequence(&mut self, nesting: usize) -> Result<RegexProgram> {
        let mut program = RegexProgram::new();
        while let [first, rest @ ..] = self.rest
            && !matches!(first, b'|' | b')')
        {
            self.rest = rest;
            let start = program.len();
            self.atom(*first, &mut program, nesting)?;
            while !matches!(first, b'^' | b'$')
                && let Some((min, max)) = self.quantifier()?
            {
                let body = program.split_off(start);
                repeat(&mut program, &body, min, max)?;
                // The matcher skips an iteration that matches nothing, but in Nix one last empty
                // iteration sets the groups. An extra optional copy of the body has that effect.
                if max.is_none() && first_bytes(&body, &self.sets).is_none() {
                    repeat(&mut program, &body, 0, Some(1))?;
                }
            }
            if program.len() > MAX_INSTRUCTIONS {
                return Err(TOO_LARGE);
            }
        }
        Ok(program)
    }

    /// Parses the atom whose first byte has been consumed, and appends its instructions.
    fn atom(&mut self, first: u8, program: &mut RegexProgram, nesting: usize) -> Result<()> {
        let last = match first {
            b'^' => Instruction::Start,
            b'$' => Instruction::End,
            // `.` matches every byte except NUL.
            b'.' => self.set(ByteSet([!1, !0, !0, !0])),
            b'[' => self.bracket().map(|set| self.set(set))?,
            b'*' | b'+' | b'?' | b'{' => return Err("there is nothing to repeat"),
            b'\\' => match self.rest.split_off_first() {
                Some(&byte) if b".[\\()*+?{|^$".contains(&byte) => Instruction::Byte(byte),
                _ => return Err("a backslash may stand only before one of .[\\()*+?{|^$"),
            },
            b'(' => {
                let slot = 2 * self.groups as u32;
                self.groups += 1;
                program.push(Instruction::Save(slot));
                program.extend(self.alternatives(nesting + 1)?);
                if !self.accept(b")") {
                    return Err("a '(' is never closed");
                }
                Instruction::Save(slot + 1)
            }
            byte => Instruction::Byte(byte),
        };
        program.push(last);
        Ok(())
    }

    fn set(&mut self, set: ByteSet) -> Instruction {
        self.sets.push(set);
        Instruction::Set(self.sets.len() as u32 - 1)
    }

    /// Parses an optional `*`, `+`, `?` or `{…}`, and returns the minimum and maximum number of
    /// repetitions.
    fn quantifier(&mut self) -> Result<Option<(usize, Option<usize>)>> {
        for (sign, bounds) in [(b"*", (0, None)), (b"+", (1, None)), (b"?", (0, Some(1)))] {
            if self.accept(sign) {
                return Ok(Some(bounds));
            }
        }
        if !self.accept(b"{") {
            return Ok(None);
        }
        let (inside, rest) = self.rest.split_once_str("}").ok_or("a '{' is never closed")?;
        self.rest = rest;
        let number = |digits: &[u8]| {
            let digits = digits.to_str().ok().filter(|digits| !digits.starts_with('+'));
            digits
                .and_then(|digits| digits.parse::<usize>().ok())
                .ok_or("'{…}' must hold one or two numbers")
        };
        let (min, max) = inside.split_once_str(",").unwrap_or((inside, inside));
        let min = number(min)?;
        let max = if max.is_empty() { None } else { Some(number(max)?) };
        if max.is_some_and(|max| max < min) {
            return Err("the numbers in '{…}' are in the wrong order");
        }
        Ok(Some((min, max)))
    }

    /// Parses a bracket expression whose `[` has been consumed.
    fn bracket(&mut self) -> Result<ByteSet> {
        let negated = self.accept(b"^");
        let mut set = ByteSet::default();
        let mut is_first = true;
        while is_first || !self.accept(b"]") {
            if self.accept(b"[:") {
                let (name, rest) =
                    self.rest.split_once_str(":]").ok_or("a '[:' is never closed")?;
                self.rest = rest;
                let member = character_class(&name.to_ascii_lowercase())
                    .ok_or("'[:…:]' names an unknown character class")?;
                set.insert_matching(|byte| member(&byte));
            } else if !is_first && self.rest.starts_with(b"-") && !self.rest.starts_with(b"-]") {
                return Err("a '-' in brackets must come first or last, or make a range");
            } else {
                let low = self.bracket_byte()?;
                let high = if !self.rest.starts_with(b"-]") && self.accept(b"-") {
                    self.bracket_byte()?
                } else {
                    low
                };
                // Nix uses C++'s `std::regex`, which compares bytes as signed numbers.
                if low as i8 > high as i8 {
                    return Err("a range in brackets ends before it starts");
                }
                for byte in low as i8..=high as i8 {
                    set.insert(byte as u8);
                }
            }
            is_first = false;
        }
        Ok(if negated { ByteSet(set.0.map(|word| !word)) } else { set })
    }

    /// Parses one byte in a bracket expression, which may be written as `[.x.]` or `[=x=]`.
    fn bracket_byte(&mut self) -> Result<u8> {
        let (byte, rest) = match self.rest {
            [b'[', open @ (b'.' | b'='), byte, close, b']', rest @ ..] if open == close => {
                (byte, rest)
            }
            [b'[', b'.' | b'=' | b':', ..] => {
                return Err(
                    "'[.' and '[=' must enclose one character, and '[:' cannot end a range",
                );
            }
            [byte, rest @ ..] => (byte, rest),
            [] => return Err("a '[' is never closed"),
        };
        self.rest = rest;
        Ok(*byte)
    }
}

/// Appends instructions that match `body` from `min` to `max` times. A `max` of `None` means no
/// limit.
fn repeat(
    program: &mut RegexProgram,
    body: &[Instruction],
    min: usize,
    max: Option<usize>,
) -> Result<()> {
    if max.unwrap_or(min).saturating_mul(body.len() + 1) > MAX_INSTRUCTIONS {
        return Err(TOO_LARGE);
    }
    for _ in 0..min {
        program.extend(body);
    }
    let Some(max) = max else {
        program.push(fork(body.len() + 2, true));
        program.extend(body);
        program.push(Instruction::Jump(-(body.len() as i32 + 1)));
        return if program.len() > MAX_INSTRUCTIONS { Err(TOO_LARGE) } else { Ok(()) };
    };
    for remaining in (1..=max - min).rev() {
        program.push(fork(remaining * (body.len() + 1), true));
        program.extend(body);
    }
    Ok(())
}

/// Returns the test for a class such as `[:alpha:]`.
fn character_class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| matches!(byte, b' ' | b'\t'),
        b"cntrl" => u8::is_ascii_control,
        b"digit" | b"d" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| matches!(byte, b' '..=b'~'),
        b"punct" => u8::is_ascii_punctuation,
        b"space" | b"s" => |byte| matches!(byte, b' ' | b'\t'..=b'\r'),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        b"w" => |byte| byte.is_ascii_alphanumeric() || *byte == b'_',
        _ => return None,
    })
}
