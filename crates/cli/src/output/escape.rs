//! Escapes stored text so that it cannot control a terminal or fake a line of output.

use std::fmt::Write;

/// Escapes every control character, including line breaks, so that the text stays on one line.
pub fn one_line(text: impl AsRef<[u8]>) -> String {
    escape(text.as_ref(), &[])
}

/// Escapes every control character except newline and tab. It uses JSON's escape syntax, so JSON output stays valid and
/// keeps its meaning.
pub fn for_terminal(text: &[u8]) -> String {
    escape(text, &['\n', '\t'])
}

fn escape(text: &[u8], kept: &[char]) -> String {
    // Most text needs no escaping. `fold` has no early exit, so unlike `any` it is vectorized.
    let may_have_control = text.iter().fold(false, |any, &byte| any | may_start_control(byte));
    if !may_have_control && let Ok(plain) = str::from_utf8(text) {
        return plain.to_owned();
    }
    let mut escaped = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                _ if !is_control(c) || kept.contains(&c) => escaped.push(c),
                '\n' | '\r' | '\t' => escaped.extend(c.escape_default()),
                _ => _ = write!(escaped, "\\u{:04x}", u32::from(c)),
            }
        }
        for byte in chunk.invalid() {
            _ = write!(escaped, "\\x{byte:02x}");
        }
    }
    escaped
}

/// Returns true for characters that could disturb a terminal: the C0 and C1 control characters, DEL, Unicode's line and
/// paragraph separators, and the marks that reorder bidirectional text.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Returns true if the UTF-8 of some character for which [`is_control`] holds starts with this byte.
fn may_start_control(byte: u8) -> bool {
    matches!(byte, ..b' ' | 0x7F | 0xC2 | 0xD8 | 0xE2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn c0_c1_and_bidi_controls_are_escaped_and_other_text_is_not() {
        assert_eq!(one_line("订\x1b[2J\x7f\u{9b}\u{202e}😀\r\n"), r"订\u001b[2J\u007f\u009b\u202e😀\r\n");
    }

    #[test]
    fn every_control_character_is_escaped_even_if_it_is_the_only_one() {
        for control in (char::MIN..=char::MAX).filter(|&c| is_control(c)) {
            assert!(one_line(control.to_string()).starts_with('\\'), "{control:?}");
        }
    }

    #[test]
    fn bytes_that_are_not_text_are_shown_in_hex() {
        assert_eq!(for_terminal(b"a\x9b\xff\n"), "a\\x9b\\xff\n");
    }
}
