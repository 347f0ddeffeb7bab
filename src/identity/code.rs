//! The part of a source that decides its machine code. The tests' simulator includes this file too.

/// C++ less its comments, and less the spaces and line breaks that mean nothing. It is for hashing, and need
/// not compile.
pub fn code_of(source: &str) -> Vec<u8> {
    let source = source.replace("\\\n", "");
    let (mut rest, mut code) = (source.as_bytes(), Vec::with_capacity(source.len()));
    let (mut is_apart, mut in_directive) = (false, false);
    while let Some(&first) = rest.first() {
        let (token, after) = rest.split_at(token_length(rest));
        rest = after;
        if first == b'\n' && in_directive {
            code.push(first);
            in_directive = false;
        } else if first.is_ascii_whitespace() || token.starts_with(b"//") || token.starts_with(b"/*") {
            is_apart = true;
        } else {
            match code.last() {
                // A formatter may break a long string in two.
                Some(b'"') if first == b'"' => {
                    code.pop();
                    code.extend(&token[1..]);
                }
                Some(&last) if is_apart && space_matters(last, first, in_directive) => {
                    code.push(b' ');
                    code.extend(token);
                }
                _ => code.extend(token),
            }
            (is_apart, in_directive) = (false, in_directive || first == b'#');
        }
    }
    code
}

/// That of the comment, literal or word that `text` starts with, or else 1.
fn token_length(text: &[u8]) -> usize {
    let end = match text {
        [b'/', b'/', ..] => text.iter().position(|&byte| byte == b'\n'),
        [b'/', b'*', rest @ ..] => rest.windows(2).position(|pair| pair == b"*/").map(|at| at + 4),
        [quote @ (b'"' | b'\''), rest @ ..] => {
            let mut is_escaped = false;
            let closes = |byte: &u8| {
                let closes = byte == quote && !is_escaped;
                is_escaped = *byte == b'\\' && !is_escaped;
                closes
            };
            rest.iter().position(closes).map(|at| at + 2)
        }
        // A quote in a number separates its digits.
        [b'0'..=b'9', ..] => text.iter().position(|&byte| !is_in_word(byte) && byte != b'\''),
        [first, ..] if is_in_word(*first) => text.iter().position(|&byte| !is_in_word(byte)),
        _ => Some(1),
    };
    end.unwrap_or(text.len())
}

/// As in `int x`, `a - -b` and `#define A (1)`.
fn space_matters(before: u8, after: u8, in_directive: bool) -> bool {
    match before {
        b'+' | b'-' | b'&' => after == before,
        _ => is_in_word(before) && (is_in_word(after) || in_directive && after == b'('),
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_layout_are_no_code() {
        for [one, other] in [
            ["int a = -b; // it's \"one\"\nf(a);", "int /* two */ a=\n    -b;f( a ) ;"],
            ["int a; // on \\\n and on", "int/**/a;"],
            ["#define F(x) \\\n  g(x)  // note\nint a;", "  #define F(x) g(x)\n\n int a;"],
            ["asm(\"one \"\n    \"two\"\n    :\n    : \"r\"(a));", "asm(\"one two\" ::\"r\"(a));"],
            ["a = 1'000; // one", "a = 1'000; // two"],
            ["f('\"', \"\\\\\"); // one", "f('\"', \"\\\\\"); // two"],
        ] {
            assert_eq!(code_of(one), code_of(other), "{one}");
        }
    }

    #[test]
    fn what_the_compiler_tells_apart_is_other_code() {
        for [one, other] in [
            ["int a;", "inta;"],
            ["a - -b", "a-- - b"],
            ["a + ++b", "a++ + b"],
            ["f(\"a b\")", "f(\"a  b\")"],
            ["f(\"// one\")", "f(\"// two\")"],
            ["f(\"\\\" /* one */\")", "f(\"\\\" /* two */\")"],
            ["#define A (x)", "#define A(x)"],
            ["#define A x\n;", "#define A x;\n"],
            ["/*/ */ one", "/*/ */ two"],
        ] {
            assert_ne!(code_of(one), code_of(other), "{one}");
        }
    }
}
