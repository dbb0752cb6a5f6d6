//! Merges two writers' changes to one text. Unlike git's merge, and the `similar` crate's, it takes
//! changes to neighbouring lines: two writers that each add a line at the end are the usual case.

use std::ops::Range;
use std::time::Duration;

use crate::line_diff::differences;

/// After this long a diff is still right, though no longer the shortest.
pub const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// Only a line feed ends a line, as in git.
pub fn lines(text: &str) -> Vec<&str> {
    text.split_inclusive('\n').collect()
}

/// Some of the base's lines, and what takes their place.
#[derive(PartialEq)]
struct Hunk<'a>(Range<usize>, &'a [&'a str]);

fn hunks<'a>(base: &[&str], side: &'a [&'a str]) -> Vec<Hunk<'a>> {
    differences(base, side, DIFF_TIMEOUT)
        .into_iter()
        .map(|(old, new)| Hunk(old, &side[new]))
        .collect()
}

/// `None` if both changed the same lines, or added different ones at the same place.
pub fn merge(base: &str, one: &str, other: &str) -> Option<String> {
    let [base, one, other] = [base, one, other].map(lines);
    let mut all = hunks(&base, &one);
    all.extend(hunks(&base, &other));
    all.sort_by_key(|Hunk(range, _)| (range.start, range.end));
    all.dedup();
    let clash = |pair: &[Hunk]| pair[1].0.start < pair[0].0.end || pair[0].0 == pair[1].0;
    if all.windows(2).any(clash) {
        return None;
    }
    let (mut merged, mut end) = (Vec::<&str>::new(), 0);
    for Hunk(range, replacement) in all {
        merged.extend(&base[end..range.start]);
        merged.extend(replacement);
        end = range.end;
    }
    merged.extend(&base[end..]);
    // A last line without its end must not run into another.
    let stay_apart = merged.iter().rev().skip(1).all(|line| line.ends_with('\n'));
    stay_apart.then(|| merged.concat())
}

#[cfg(test)]
mod tests {
    #[test]
    fn changes_merge_unless_they_share_a_line_or_a_place() {
        let merge = |texts: [&str; 3]| {
            let [base, one, other] = texts.map(|text| text.replace(' ', "\n"));
            super::merge(&base, &one, &other).map(|text| text.replace('\n', " "))
        };
        for (texts, expected) in [
            (["x a ", "x ", "x a b "], Some("x b ")),
            (["a b ", "A b ", "a B "], Some("A B ")),
            (["a b ", "A b ", "A b c "], Some("A b c ")),
            (["a b ", "A b ", "1 b "], None),
            (["a ", "a b ", "a c "], None),
            (["a b c ", "c ", "a 1 b c "], None),
            (["x a ", "x", "x a b "], None),
        ] {
            assert_eq!(merge(texts).as_deref(), expected, "{texts:?}");
        }
    }
}
