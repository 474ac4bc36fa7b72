//! Compiles a pattern to a program.

use bstr::ByteSlice;

use super::{ByteSet, Instruction, Regex, first_bytes};

const MAX_PROGRAM: usize = 200_000;
const MAX_NESTING: usize = 500;
const TOO_LARGE: &str = "it is too large";

type Result<T> = std::result::Result<T, &'static str>;
type Program = Vec<Instruction>;

pub(super) fn parse(pattern: &[u8]) -> Result<Regex> {
    let mut parser = Parser { rest: pattern, sets: Vec::new(), groups: 0 };
    let mut program = parser.alternatives(0)?;
    if !parser.rest.is_empty() {
        return Err("a ')' has no '('");
    }
    program.push(Instruction::Accept);
    Ok(Regex { program, sets: parser.sets, groups: parser.groups, forks: 0, first: None })
}

struct Parser<'a> {
    rest: &'a [u8],
    sets: Vec<ByteSet>,
    groups: usize,
}

fn fork(target: usize, greedy: bool) -> Instruction {
    Instruction::Fork { target: target as i32, greedy, number: 0 }
}

impl Parser<'_> {
    fn accept(&mut self, text: &[u8]) -> bool {
        self.rest.strip_prefix(text).inspect(|rest| self.rest = rest).is_some()
    }

    fn alternatives(&mut self, nesting: usize) -> Result<Program> {
        if nesting > MAX_NESTING {
            return Err("its groups are nested too deeply");
        }
        let (mut program, mut exits) = (Program::new(), Vec::new());
        loop {
            let sequence = self.sequence(nesting)?;
            if program.len() + sequence.len() > MAX_PROGRAM {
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

    fn sequence(&mut self, nesting: usize) -> Result<Program> {
        let mut program = Program::new();
        while let [first, rest @ ..] = self.rest
            && !matches!(first, b'|' | b')')
        {
            self.rest = rest;
            let start = program.len();
            self.atom(*first, &mut program, nesting)?;
            while !matches!(first, b'^' | b'$')
                && let Some((least, most)) = self.quantifier()?
            {
                let body = program.split_off(start);
                repeat(&mut program, &body, least, most)?;
                // The matcher drops a round that takes nothing. In Nix a last one sets the groups.
                if most.is_none() && first_bytes(&body, &self.sets).is_none() {
                    repeat(&mut program, &body, 0, Some(1))?;
                }
            }
            if program.len() > MAX_PROGRAM {
                return Err(TOO_LARGE);
            }
        }
        Ok(program)
    }

    fn atom(&mut self, first: u8, program: &mut Program, nesting: usize) -> Result<()> {
        let last = match first {
            b'^' => Instruction::Start,
            b'$' => Instruction::End,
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
                self.accept(b")")
                    .then_some(Instruction::Save(slot + 1))
                    .ok_or("a '(' is never closed")?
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
        let (least, most) = inside.split_once_str(",").unwrap_or((inside, inside));
        let (least, most) = (number(least)?, (!most.is_empty()).then(|| number(most)).transpose()?);
        if most.is_some_and(|most| most < least) {
            return Err("the numbers in '{…}' are in the wrong order");
        }
        Ok(Some((least, most)))
    }

    /// Parses what follows a `[`.
    fn bracket(&mut self) -> Result<ByteSet> {
        let negated = self.accept(b"^");
        let (mut set, mut is_first) = (ByteSet::default(), true);
        while is_first || !self.accept(b"]") {
            if self.accept(b"[:") {
                let (name, rest) =
                    self.rest.split_once_str(":]").ok_or("a '[:' is never closed")?;
                self.rest = rest;
                let member =
                    class(&name.to_ascii_lowercase()).ok_or("it names an unknown class")?;
                set.add(|byte| member(&byte));
            } else if !is_first && self.rest.starts_with(b"-") && !self.rest.starts_with(b"-]") {
                return Err("a '-' in brackets must come first or last, or make a range");
            } else {
                let low = self.bracket_byte()?;
                let high = if !self.rest.starts_with(b"-]") && self.accept(b"-") {
                    self.bracket_byte()?
                } else {
                    low
                };
                // The C++ library compares signed bytes.
                if low as i8 > high as i8 {
                    return Err("a range runs backwards");
                }
                (low as i8..=high as i8).for_each(|byte| set.insert(byte as u8));
            }
            is_first = false;
        }
        Ok(if negated { ByteSet(set.0.map(|word| !word)) } else { set })
    }

    fn bracket_byte(&mut self) -> Result<u8> {
        let (byte, rest) = match self.rest {
            [b'[', open @ (b'.' | b'='), byte, close, b']', rest @ ..] if open == close => {
                (byte, rest)
            }
            [b'[', b'.' | b'=' | b':', ..] => return Err("'[.', '[=' or '[:' is misused"),
            [byte, rest @ ..] => (byte, rest),
            [] => return Err("a '[' is never closed"),
        };
        self.rest = rest;
        Ok(*byte)
    }
}

fn repeat(
    program: &mut Program,
    body: &[Instruction],
    least: usize,
    most: Option<usize>,
) -> Result<()> {
    if most.unwrap_or(least).saturating_mul(body.len() + 1) > MAX_PROGRAM {
        return Err(TOO_LARGE);
    }
    (0..least).for_each(|_| program.extend(body));
    let Some(most) = most else {
        program.push(fork(body.len() + 2, true));
        program.extend(body);
        program.push(Instruction::Jump(-(body.len() as i32 + 1)));
        return if program.len() > MAX_PROGRAM { Err(TOO_LARGE) } else { Ok(()) };
    };
    for remaining in (1..=most - least).rev() {
        program.push(fork(remaining * (body.len() + 1), true));
        program.extend(body);
    }
    Ok(())
}

fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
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
