//! Compares the output that a page of the manual shows with what a command really printed. In a
//! page, `…` stands for any text.

use serde_json::Value;

/// Checks that `actual` has the lines of `shown`, in the same order. `actual` may have more lines,
/// because a page may leave lines out.
#[track_caller]
pub(super) fn assert_shows(shown: &str, actual: &str) {
    let mut remaining_lines = actual.lines();
    for shown_line in shown.lines() {
        assert!(
            remaining_lines.any(|actual_line| text_matches(shown_line, actual_line)),
            "`{shown_line}` is missing or out of order in:\n{actual}"
        );
    }
}

/// Checks that `actual` has everything that the JSON text `shown` has. `actual` may have more keys,
/// because a page may leave keys out.
#[track_caller]
pub(super) fn assert_shows_json(shown: &str, actual: &Value) {
    let expected = serde_json::from_str(shown).expect(shown);
    assert!(json_matches(&expected, actual), "the page shows\n{expected}\nfor\n{actual}");
}

fn json_matches(shown: &Value, actual: &Value) -> bool {
    match (shown, actual) {
        (Value::Object(shown), Value::Object(actual)) => shown.iter().all(|(key, shown_value)| {
            actual.get(key).is_some_and(|actual_value| json_matches(shown_value, actual_value))
        }),
        (Value::Array(shown), Value::Array(actual)) => {
            shown.len() == actual.len()
                && shown.iter().zip(actual).all(|(shown, actual)| json_matches(shown, actual))
        }
        (Value::String(shown), Value::String(actual)) => text_matches(shown, actual),
        _ => shown == actual,
    }
}

/// Matches `actual` against `shown` as a glob pattern, in which `…` is the wildcard.
fn text_matches(shown: &str, actual: &str) -> bool {
    store_driver::glob_matches(&shown.replace('…', "*"), actual)
}
