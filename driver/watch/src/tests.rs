//! Unit tests of the parts that need no binary: the parser of conditions, names, and locations.

use store_agent::monitoring::WatchValue;

use crate::location::{Piece, RAX, VariableLocation};
use crate::{names, syntax};

/// Evaluates a condition in which `a` is 5, `b` is -2 and `text:string` is "hello". Any other
/// variable cannot be read, as if it were behind a null pointer.
fn holds(condition: &str) -> Result<bool, String> {
    let mut slots = Vec::new();
    let formula = syntax::parse_condition(condition, &mut slots)?;
    let values = slots.iter().map(|slot| match &*slot.path.name {
        "a" => WatchValue::Int(5),
        "b" => WatchValue::Int(-2),
        "text" => WatchValue::Text(b"hello".into()),
        _ => WatchValue::None,
    });
    Ok(formula.holds(&values.collect::<Vec<_>>()))
}

#[test]
fn operators_have_pythons_precedence() {
    for (condition, expected) in [
        ("a + b * 2 == 1", true),
        ("a - 1 - 1 == 3", true),
        ("a & 4 == 4", true),
        ("-a < b", true),
        ("not a == 4", true),
        ("!a == 1", false),
        ("a == 4 || b < 0 && a > 0x4", true),
        ("(a == 4 or b < 0) and a > 5", false),
        ("a / 2 == 2 and a / 2.0 == 2.5", true),
        ("1 << 64 > 0xffff_ffff_ffff_ffff", true),
        ("b << 126 < 0 and 1 << 126 > 0", true),
        ("1 << 127 == None and a << 126 == None", true),
        ("a + 92 == 'a'", true),
        (r#"text:string == "hello" and 'ell' in text:string"#, true),
        ("'x' in text:string", false),
        ("gone->next == None", true),
        ("gone == 0 or gone < 1 or gone >= 1", false),
        ("a % 0", false),
        ("android or order", false),
    ] {
        assert_eq!(holds(condition), Ok(expected), "{condition}");
    }
}

#[test]
fn an_invalid_condition_is_explained() {
    for (condition, part) in [
        ("", "expected a name at the end"),
        ("0 < a < 9", "do not chain"),
        ("a == 010", "a number such as"),
        ("(a", "expected ')' at the end"),
        ("a == 'hello", "no closing quote"),
        ("a:text", "'text' is not string"),
        ("text:string + 1", "cannot be used in arithmetic"),
        ("text:string == 12", "a number is used as a string"),
        ("a in b", "a number is used as a string"),
        ("a b", "expected the end of the expression, but found `b`"),
        (&"(".repeat(2000), "up to 1000 bytes"),
        (&"(".repeat(1000), "at the end"),
    ] {
        let error = holds(condition).unwrap_err();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn generics_and_clone_suffixes_are_removed_from_names() {
    for (name, expected) in [
        ("std::vector<int, std::allocator<int> >::push_back", "std::vector::push_back"),
        ("<farm::Goat<T> as core::convert::From<fn() -> u8>>::from", "farm::Goat::from"),
        ("<farm::Goat>::eat::<u8>", "farm::Goat::eat"),
        ("bank::name[abi:cxx11]", "bank::name"),
        ("bank::Sum<int>::operator<<", "bank::Sum::operator<<"),
    ] {
        assert_eq!(names::without_generics(name), expected);
    }
    assert_eq!(names::source_name("_ZN4bank8transferERNS_7AccountEl.isra.0"), "bank::transfer");
}

#[test]
fn equal_captures_share_a_slot() {
    let mut slots = vec![syntax::parse_capture("p->size").unwrap()];
    syntax::parse_condition("p.size > 0 and p.size:u8 < 9", &mut slots).unwrap();
    let texts: Vec<_> = slots.iter().map(|slot| &slot.text).collect();
    assert_eq!(texts, ["p->size", "p.size:u8"]);
}

#[test]
fn a_long_list_of_names_is_cut_short() {
    assert_eq!(names::short_list(["a", "b"]), "a, b");
    assert_eq!(names::short_list(["x"; 20]), "x, ".repeat(12) + "…");
}

#[test]
fn a_bit_is_found_in_its_piece() {
    let location = VariableLocation::Pieces(vec![
        Piece { size_in_bits: 32, location: None },
        Piece { size_in_bits: 32, location: Some(VariableLocation::register(RAX)) },
    ]);
    let offset_in_piece = |bit| location.piece_at(bit).map(|(_, offset)| offset);
    assert_eq!(offset_in_piece(8), None);
    assert_eq!(offset_in_piece(40), Some(8));
    assert_eq!(offset_in_piece(64), None);
}
