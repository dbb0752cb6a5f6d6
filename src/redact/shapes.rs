//! Secrets that announce themselves: tokens with a well-known prefix, and JWTs.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::{Span, is_cut, run_of};

#[derive(Clone, Copy)]
enum Shape {
    /// At least so many letters, digits, `-` and `_`, which look random.
    Token(usize),
    /// The same, with dots between its parts.
    Dotted(usize),
    /// Exactly so many capitals and digits.
    Capitals(usize),
    /// At least so many hexadecimal digits.
    Hex(usize),
    Jwt,
    /// The prefix is no part of the secret.
    After,
}

const SHAPES: &[(&[&str], Shape)] = &[
    // Anthropic, OpenAI, OpenRouter and the many that copy them; Groq, xAI, Hugging Face and more.
    (&["sk-", "gsk_", "xai-", "pplx-", "nvapi-", "csk-"], Shape::Token(20)),
    (&["hf_", "r8_", "npm_", "pypi-"], Shape::Token(30)),
    (&["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"], Shape::Token(30)),
    (&["glpat-", "gldt-", "glrt-", "glptt-", "glcbt-", "gloas-"], Shape::Dotted(20)),
    (&["AKIA", "ASIA"], Shape::Capitals(16)),
    (&["AIza", "GOCSPX-"], Shape::Token(28)),
    (&["ya29."], Shape::Dotted(20)),
    (&["xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xoxe-", "xapp-"], Shape::Token(20)),
    (&["sk_live_", "sk_test_", "rk_live_", "rk_test_", "whsec_"], Shape::Token(16)),
    (&["stockade-"], Shape::Hex(48)),
    (&["eyJ"], Shape::Jwt),
    (&["Bearer ", "bearer ", "hooks.slack.com/services/"], Shape::After),
];

/// The prefixes, and the place of each in `SHAPES`.
static PREFIXES: LazyLock<(AhoCorasick, Vec<usize>)> = LazyLock::new(|| {
    let rows = SHAPES.iter().enumerate();
    let (prefixes, rows): (Vec<&str>, _) =
        rows.flat_map(|(row, shape)| shape.0.iter().map(move |prefix| (*prefix, row))).unzip();
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::DFA));
    (builder.build(prefixes).expect("a few short prefixes fit any automaton"), rows)
});

pub fn find(text: &[u8], found: &mut Vec<Span>) {
    // No shape reads a byte twice, so a text full of prefixes takes linear time.
    let mut read = [0; SHAPES.len()];
    for prefix in PREFIXES.0.find_iter(text) {
        let row = PREFIXES.1[prefix.pattern()];
        if prefix.start() >= read[row] && starts_word(&text[..prefix.start()]) {
            read[row] = token(text, prefix.range(), SHAPES[row].1, found);
        }
    }
}

/// A colour code or a URL's escape ends in a letter or digit, and still parts two words.
fn starts_word(before: &[u8]) -> bool {
    matches!(before, [.., b'%', _, _] | [.., b'[' | b';' | b'0'..=b'9', b'm'] | [.., b'[', b'K'])
        || !before.last().is_some_and(u8::is_ascii_alphanumeric)
}

/// Returns how far it read.
fn token(text: &[u8], prefix: Span, shape: Shape, found: &mut Vec<Span>) -> usize {
    let (others, least): (&[u8], _) = match shape {
        Shape::Token(least) => (b"-_", least),
        Shape::Dotted(least) => (b"-_.", least),
        Shape::Jwt => (b"-_.", 30),
        Shape::Capitals(least) | Shape::Hex(least) => (b"", least),
        Shape::After => (b"-_.~+/=", 16),
    };
    let run = run_of(text, prefix.end, |it| it.is_ascii_alphanumeric() || others.contains(&it));
    let full_stops = text[run.clone()].iter().rev().take_while(|&&byte| byte == b'.').count();
    let body = &text[run.start..run.end - full_stops];
    let is_cut = is_cut(text, run.end);
    let fits = match shape {
        Shape::Capitals(count) => body.len() <= count && !body.iter().any(u8::is_ascii_lowercase),
        Shape::Hex(_) => body.iter().all(u8::is_ascii_hexdigit),
        Shape::Jwt => is_cut || body.iter().filter(|&&byte| byte == b'.').count() >= 2,
        _ => is_cut || !is_words(body, false),
    };
    if fits && body.len() >= if is_cut { 4 } else { least } {
        let start = if matches!(shape, Shape::After) { prefix.end } else { prefix.start };
        found.push(start..run.start + body.len());
    }
    run.end
}

/// Whether this is a name such as `config_user_agent`, `learn-model-v2` or `YOUR_TOKEN_HERE`, or
/// with `in_any_case` one such as `nextToken`, for which a random token can very rarely pass.
pub fn is_words(text: &[u8], in_any_case: bool) -> bool {
    text.split(|byte| !byte.is_ascii_alphanumeric()).all(|word| {
        let count = |is: fn(&u8) -> bool| word.iter().filter(|byte| is(byte)).count();
        let changes = |from: fn(&u8) -> bool, to: fn(&u8) -> bool| {
            word.windows(2).filter(|pair| from(&pair[0]) && to(&pair[1])).count()
        };
        let capitals = count(u8::is_ascii_uppercase);
        let is_spelled = match changes(u8::is_ascii_lowercase, u8::is_ascii_uppercase) {
            0 => word.len() <= 20,
            _ => in_any_case && (capitals * 3 <= word.len() || word.len() < 8),
        };
        is_spelled
            && count(u8::is_ascii_digit) <= 4
            && changes(u8::is_ascii_digit, u8::is_ascii_alphabetic) <= 1
    })
}
