//! Joins two changes to one note. There is nobody to ask, so where they meet, both are kept.

use std::time::Duration;

use crate::line_diff::differences;

/// Past this, the comparison finds larger changes than there are, and no line is lost.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

/// `None` stands for a note that does not exist. A change outweighs a deletion.
pub fn merge(base: Option<&str>, ours: Option<&str>, theirs: Option<&str>) -> Option<String> {
    match (ours, theirs) {
        _ if ours == base => theirs.map(Into::into),
        _ if theirs == base || theirs == ours => ours.map(Into::into),
        (Some(ours), Some(theirs)) => Some(merge_lines(base.unwrap_or_default(), ours, theirs)),
        _ => ours.or(theirs).map(Into::into),
    }
}

/// For each line of the base, and for its end: the lines put before it, and whether it stays.
fn changes<'a>(base: &[&str], text: &'a str) -> Vec<(Vec<&'a str>, bool)> {
    let lines: Vec<_> = text.lines().collect();
    let mut changes = vec![(Vec::new(), true); base.len() + 1];
    for (old, new) in differences(base, &lines, DIFF_TIMEOUT) {
        changes[old.start].0.extend(&lines[new]);
        for line in &mut changes[old] {
            line.1 = false;
        }
    }
    changes
}

fn merge_lines(base: &str, ours: &str, theirs: &str) -> String {
    let base: Vec<_> = base.lines().collect();
    let mut merged = Vec::new();
    let both = changes(&base, ours).into_iter().zip(changes(&base, theirs));
    for (at, ((our_lines, we_keep), (their_lines, they_keep))) in both.enumerate() {
        let known: std::collections::HashSet<_> = their_lines.iter().collect();
        merged.extend(&their_lines);
        merged.extend(our_lines.iter().filter(|line| !known.contains(line)));
        if we_keep && they_keep {
            merged.extend(base.get(at));
        }
    }
    merged.iter().map(|line: &&str| format!("{line}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_side_loses_a_line_that_it_wrote() {
        for (base, ours, theirs, expected) in [
            (Some("a\n"), Some("a\nb\n"), Some("a\nc"), Some("a\nc\nb\n")),
            (Some("a\nb\nc\n"), Some("b\nc\n"), Some("a\nb\nC\n"), Some("b\nC\n")),
            (Some("a\n"), Some("x\n"), Some("y\n"), Some("y\nx\n")),
            (None, Some("# h\nb\n"), Some("# h\nc\n"), Some("# h\nc\nb\n")),
            (Some("a\n"), None, Some("a\nc\n"), Some("a\nc\n")),
            (Some("a\n"), None, Some("a\n"), None),
            (Some("a"), Some("a"), Some("no end"), Some("no end")),
        ] {
            assert_eq!(merge(base, ours, theirs).as_deref(), expected, "{ours:?} {theirs:?}");
        }
    }
}
