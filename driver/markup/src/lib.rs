//! What the pages and the XML share. Every text goes through [`escape`].

/// A whole page. It can load nothing, and run no script.
pub fn document(title: &str, body: &str) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n\
         <title>{}</title>\n<style>\n{}</style>\n{body}</html>\n",
        escape(title),
        include_str!("page.css"),
    )
}

pub fn verdict(passed: bool) -> &'static str {
    if passed { "passed" } else { "failed" }
}

/// For text and attributes alike. XML cannot hold most control characters in any form.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '<' | '>' | '&' | '"' | '\'' => escaped += &format!("&#{};", u32::from(character)),
            '\n' | '\t' => escaped.push(character),
            '\r' => {}
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// A relative path as a URL.
pub fn href(path: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"/.-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!("./{}", path.bytes().map(encode).collect::<String>())
}

/// The text of an XML file.
///
/// UTF-8, UTF-16 with its mark, or else Latin-1. Tools copy control characters from what they ran,
/// which XML forbids.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match (bytes, str::from_utf8(bytes)) {
        ([0xff, 0xfe, rest @ ..], _) => wide(rest, u16::from_le_bytes),
        ([0xfe, 0xff, rest @ ..], _) => wide(rest, u16::from_be_bytes),
        (_, Ok(text)) => text.trim_start_matches('\u{feff}').to_owned(),
        _ => bytes.iter().copied().map(char::from).collect(),
    };
    text.replace(|it: char| it < ' ' && !"\t\n\r".contains(it), "\u{fffd}")
}
