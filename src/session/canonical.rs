//! JSON in the canonical form of RFC 8785. What that form would change is refused, not rounded.

use std::fmt;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// The caller bounds the depth.
pub fn of(json: &RawValue) -> Result<String, String> {
    let text = json.get();
    let why = |error: serde_json::Error| error.to_string();
    let quoted = |text: &str| serde_json::to_string(text).map_err(why);
    match text.as_bytes().first() {
        Some(b'{') => {
            let mut members =
                serde_json::Deserializer::from_str(text).deserialize_map(Members).map_err(why)?;
            members.sort_by(|a, b| a.0.encode_utf16().cmp(b.0.encode_utf16()));
            if members.windows(2).any(|pair| pair[0].0 == pair[1].0) {
                return Err("an object has a key twice".into());
            }
            let members =
                members.iter().map(|(key, value)| Ok(format!("{}:{}", quoted(key)?, of(value)?)));
            Ok(format!("{{{}}}", members.collect::<Result<Vec<_>, String>>()?.join(",")))
        }
        Some(b'[') => {
            let items = serde_json::from_str::<Vec<&RawValue>>(text).map_err(why)?;
            Ok(format!("[{}]", items.into_iter().map(of).collect::<Result<Vec<_>, _>>()?.join(",")))
        }
        Some(b'"') => quoted(&serde_json::from_str::<String>(text).map_err(why)?),
        Some(b't' | b'f' | b'n') => Ok(text.into()),
        _ => {
            let value = text.parse::<f64>().ok().filter(|value| value.is_finite());
            let shortest = value.map(|value| ryu_js::Buffer::new().format_finite(value).to_owned());
            let exact = shortest.filter(|shortest| decimal(shortest) == decimal(text));
            exact.ok_or("a number would not keep its value as a double; pass it as a string".into())
        }
    }
}

/// A number's significant digits, and where its point stands among them.
fn decimal(number: &str) -> Option<(String, i64)> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let digits = digits.trim_start_matches(['-', '0']);
    if digits.is_empty() {
        return Some((String::new(), 0));
    }
    let point =
        exponent.parse::<i64>().ok()?.checked_add(digits.len() as i64 - fraction.len() as i64)?;
    Some((digits.trim_end_matches('0').into(), point))
}

#[cfg(test)]
mod tests {
    fn canonical(json: &str) -> Option<String> {
        super::of(serde_json::from_str(json).unwrap()).ok()
    }

    #[test]
    fn the_form_is_canonical_and_never_changes_a_value() {
        for (given, expected) in [
            (
                "[1.0, -0, 0e999999999999999999999, 1E2, 0.10, 1e21, 1e20, 0.0000001]",
                "[1,0,0,100,0.1,1e+21,100000000000000000000,1e-7]",
            ),
            ("[9007199254740992, -5e-324]", "[9007199254740992,-5e-324]"),
            (
                r#"{ "\ufb33": 1, "😀": [ ], "a": {"b": null, "B": true} }"#,
                "{\"a\":{\"B\":true,\"b\":null},\"😀\":[],\"\u{fb33}\":1}",
            ),
            (r#""\u0041\/\u001F\u007f\u000a""#, "\"A/\\u001f\u{7f}\\n\""),
        ] {
            assert_eq!(canonical(given).as_deref(), Some(expected));
        }
        for given in [
            "9007199254740993",
            "1e400",
            "1e-400",
            "0.10000000000000001",
            r#"["\ud800"]"#,
            r#"{"a":1,"\u0061":2}"#,
        ] {
            assert_eq!(canonical(given), None, "{given}");
        }
    }
}
