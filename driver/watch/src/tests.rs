use store_agent::monitoring::Value;

use crate::{names, syntax};

/// `a` is 5, `b` is -2, `text:string` is "hello", and `gone` lies behind a null pointer.
fn holds(condition: &str) -> Result<bool, String> {
    let mut slots = Vec::new();
    let formula = syntax::condition(condition, &mut slots)?;
    let values = slots.iter().map(|slot| match &*slot.path.name {
        "a" => Value::Int(5),
        "b" => Value::Int(-2),
        "text" => Value::Text(b"hello".into()),
        _ => Value::None,
    });
    Ok(formula.holds(&values.collect::<Vec<_>>()))
}

#[test]
fn conditions_bind_as_in_python() {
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
fn a_wrong_condition_is_told_why() {
    for (condition, part) in [
        ("", "a name has to follow"),
        ("0 < a < 9", "do not chain"),
        ("a == 010", "a number such as"),
        ("(a", "')' has to follow"),
        ("a == 'hello", "no closing quote"),
        ("a:text", "'text' is not string"),
        ("text:string + 1", "calculates with a text"),
        (&"(".repeat(2000), "up to 1000 bytes"),
        (&"(".repeat(1000), "has to follow"),
    ] {
        let error = holds(condition).unwrap_err();
        assert!(error.contains(part), "{error}");
    }
}

#[test]
fn a_name_is_found_without_its_decorations() {
    for (name, bare) in [
        ("std::vector<int, std::allocator<int> >::push_back", "std::vector::push_back"),
        ("<farm::Goat<T> as core::convert::From<fn() -> u8>>::from", "farm::Goat::from"),
        ("<farm::Goat>::eat::<u8>", "farm::Goat::eat"),
        ("bank::name[abi:cxx11]", "bank::name"),
        ("bank::Sum<int>::operator<<", "bank::Sum::operator<<"),
    ] {
        assert_eq!(names::bare(name), bare);
    }
    assert_eq!(names::plain("_ZN4bank8transferERNS_7AccountEl.isra.0"), "bank::transfer");
}
