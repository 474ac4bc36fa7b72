//! Renders the HTML, SVG and XML files of test reports, and decodes XML files from other tools.
//!
//! Each crate keeps its own `askama` templates, which escape every value that they insert. Reports
//! also quote the output of programs, and XML cannot hold most control characters even when they are
//! escaped. So render a template with [`render`] or [`render_page`], which replace those characters.

pub mod junit;

use askama::Template;

/// Renders an HTML, SVG or XML template, and ends the result with a newline.
///
/// Carriage returns are removed, and characters that XML forbids become U+FFFD.
pub fn render(template: &impl Template) -> String {
    let text = template.render().expect("templates only format values that are in memory");
    replace_forbidden_characters(text) + "\n"
}

/// Renders a complete HTML page around `body`, with the style sheet that all reports share.
///
/// The page forbids the browser to run scripts and to load other files.
pub fn render_page(title: &str, body: &impl Template) -> String {
    render(&PageFrame { title, body })
}

#[derive(Template)]
#[template(path = "page.html")]
struct PageFrame<'a> {
    title: &'a str,
    /// Another template, which has escaped its own values.
    body: &'a dyn std::fmt::Display,
}

/// Returns "passed" or "failed". The style sheet has a class for each of the two words.
pub fn verdict(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}

/// Decodes an XML file that another tool has written, so that a strict parser accepts it.
///
/// A file with a UTF-16 byte order mark is read as UTF-16. Any other file is read as UTF-8 if it is
/// valid UTF-8, and as Latin-1 otherwise. Test tools copy control characters from the programs that
/// they run although XML forbids them, so those characters become U+FFFD.
pub fn decode_xml(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.trim_start_matches('\u{feff}').to_owned(),
            Err(_) => bytes.iter().copied().map(char::from).collect(),
        },
    };
    text.replace(is_forbidden_control, "\u{fffd}")
}

fn decode_utf16(bytes: &[u8], read_code_unit: fn([u8; 2]) -> u16) -> String {
    let (pairs, _odd_byte) = bytes.as_chunks();
    let code_units: Vec<_> = pairs.iter().copied().map(read_code_unit).collect();
    String::from_utf16_lossy(&code_units)
}

fn is_forbidden_control(character: char) -> bool {
    character < ' ' && !matches!(character, '\t' | '\n' | '\r')
}

/// Removes carriage returns, and replaces the characters that XML forbids with U+FFFD.
fn replace_forbidden_characters(text: String) -> String {
    let is_forbidden =
        |character| is_forbidden_control(character) || matches!(character, '\u{fffe}' | '\u{ffff}');
    if !text.contains(|character| character == '\r' || is_forbidden(character)) {
        return text;
    }
    text.replace('\r', "").replace(is_forbidden, "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Template)]
    #[template(source = "<p>{{ text }}</p>", ext = "html")]
    struct Paragraph {
        text: &'static str,
    }

    #[test]
    fn a_page_escapes_its_title_and_its_body_once() {
        let page = render_page("<a>", &Paragraph { text: "<b>&\x1b\u{ffff}\r\n\t" });
        assert!(page.contains("<title>&#60;a&#62;</title>"), "{page}");
        assert!(page.contains("<p>&#60;b&#62;&#38;\u{fffd}\u{fffd}\n\t</p>"), "{page}");
    }

    #[test]
    fn xml_is_decoded_from_each_supported_encoding() {
        let encodings: [&[u8]; 5] = [
            b"\xc3\xa9\x1b",
            b"\xef\xbb\xbf\xc3\xa9\x1b",
            b"\xe9\x1b",
            b"\xff\xfe\xe9\0\x1b\0",
            b"\xfe\xff\0\xe9\0\x1b",
        ];
        for bytes in encodings {
            assert_eq!(decode_xml(bytes), "é\u{fffd}");
        }
    }
}
