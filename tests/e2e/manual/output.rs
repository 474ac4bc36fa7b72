//! Compares the output that a page shows with real output. In a page, `…` stands for any text.

use serde_json::Value;

/// Checks that `actual` has the lines of `shown`, in their order. A page may leave lines out.
#[track_caller]
pub(super) fn assert_shows(shown: &str, actual: &str) {
    let mut rest = actual.lines();
    for line in shown.lines() {
        assert!(rest.any(|it| is_shown_as(line, it)), "no `{line}` at its place in:\n{actual}");
    }
}

/// Checks that `actual` has all that the JSON text `shown` has. A page may leave keys out.
#[track_caller]
pub(super) fn assert_shows_json(shown: &str, actual: &Value) {
    let expected = serde_json::from_str(shown).expect(shown);
    assert!(json_matches(&expected, actual), "the page shows\n{expected}\nfor\n{actual}");
}

fn json_matches(shown: &Value, actual: &Value) -> bool {
    match (shown, actual) {
        (Value::Object(shown), Value::Object(actual)) => shown
            .iter()
            .all(|(key, value)| actual.get(key).is_some_and(|it| json_matches(value, it))),
        (Value::Array(shown), Value::Array(actual)) => {
            shown.len() == actual.len() && shown.iter().zip(actual).all(|(a, b)| json_matches(a, b))
        }
        (Value::String(shown), Value::String(actual)) => is_shown_as(shown, actual),
        _ => shown == actual,
    }
}

fn is_shown_as(shown: &str, actual: &str) -> bool {
    store_driver::matches(&shown.replace('…', "*"), actual)
}
