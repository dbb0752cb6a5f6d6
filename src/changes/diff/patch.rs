//! One change as a patch, in the form that `git apply` takes.

use std::fmt::Write as _;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::FileDiff;
use crate::changes::merge::{DIFF_TIMEOUT, lines};
use crate::changes::revert::Texts;
use crate::changes::version::Version;
use crate::line_diff::differences;

/// How many unchanged lines are shown on each side of a change.
const CONTEXT: usize = 3;

/// A name after `prefix`, quoted as git does if it needs that.
fn name(prefix: &str, path: &Path) -> String {
    let bytes = path.as_os_str().as_bytes();
    let bytes = if prefix.is_empty() { bytes } else { bytes.strip_prefix(b"/").unwrap_or(bytes) };
    let is_plain = |c: char| !c.is_control() && c != '"' && c != '\\';
    if let Some(plain) = str::from_utf8(bytes).ok().filter(|text| text.chars().all(is_plain)) {
        return format!("{prefix}{plain}");
    }
    let escape = |&byte: &u8| match byte {
        _ if byte.is_ascii() && is_plain(byte.into()) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", bytes.iter().map(escape).collect::<String>())
}

/// Git knows three modes.
fn git_mode(version: &Version) -> &'static str {
    match version.mode & libc::S_IXUSR {
        _ if version.is(libc::S_IFLNK) => "120000",
        0 => "100644",
        _ => "100755",
    }
}

/// Where a file's lines are found: among the saved versions, or at its path if it is unchanged.
#[derive(Clone, Copy)]
pub struct Lines<'a>(pub &'a Texts<'a>, pub &'a Path);

fn text_of(version: Option<&Version>, Lines(texts, path): Lines) -> Option<String> {
    version.map_or(Some(String::new()), |version| texts.of(version, &[path]))
}

/// What a patch says of two different contents.
pub enum Body {
    /// The old text and the new.
    Lines(String, String),
    Binary(String),
}

/// Gives the body for a version before and one after, or `None` if there can be none.
pub type MakeBody<'a> = dyn FnMut(Option<&Version>, Option<&Version>) -> Option<Body> + 'a;

impl FileDiff {
    /// Adds the patch between two files or links. Returns false if their lines cannot be shown.
    pub(super) fn add_patch(
        &mut self,
        before: Option<&Version>,
        after: Option<&Version>,
        lines: Option<Lines>,
    ) -> bool {
        self.add_patch_with(before, after, &mut |before, after| {
            Some(Body::Lines(text_of(before, lines?)?, text_of(after, lines?)?))
        })
    }

    /// Returns false if `body` has none to give.
    pub(super) fn add_patch_with(
        &mut self,
        before: Option<&Version>,
        after: Option<&Version>,
        body: &mut MakeBody,
    ) -> bool {
        let both = before.zip(after);
        if both.is_some_and(|(old, new)| old.is(libc::S_IFLNK) != new.is(libc::S_IFLNK)) {
            return self.add_patch_with(before, None, body)
                & self.add_patch_with(None, after, body);
        }
        let from = self.renamed_from.as_ref().unwrap_or(&self.path);
        let (old_name, new_name) = (name("a/", from), name("b/", &self.path));
        let mut head = match (before.map(git_mode), after.map(git_mode)) {
            (None, Some(new)) => format!("new file mode {new}\n"),
            (Some(old), None) => format!("deleted file mode {old}\n"),
            (Some(old), Some(new)) if old != new => format!("old mode {old}\nnew mode {new}\n"),
            _ => String::new(),
        };
        if self.renamed_from.is_some() {
            let (from, to) = (name("", from), name("", &self.path));
            let _ = write!(head, "similarity index 100%\nrename from {from}\nrename to {to}\n");
        }
        if !both.is_some_and(|(old, new)| old.has_content_of(new)) {
            let side = |name: &str, version: Option<&Version>| match version {
                None => "/dev/null".to_owned(),
                Some(_) if name.contains(' ') => format!("{name}\t"),
                Some(_) => name.to_owned(),
            };
            match body(before, after) {
                None => return false,
                Some(Body::Binary(encoded)) => head += &encoded,
                Some(Body::Lines(old, new)) if old == new => {}
                Some(Body::Lines(old, new)) => {
                    let (from, to) = (side(&old_name, before), side(&new_name, after));
                    let _ = write!(head, "--- {from}\n+++ {to}\n");
                    self.add_hunks(&old, &new, &mut head);
                }
            }
        }
        if !head.is_empty() {
            let _ = write!(self.patch, "diff --git {old_name} {new_name}\n{head}");
        }
        true
    }

    fn add_hunks(&mut self, old: &str, new: &str, out: &mut String) {
        let [old, new] = [old, new].map(lines);
        let differences = differences(&old, &new, DIFF_TIMEOUT);
        for hunk in differences.chunk_by(|one, next| next.0.start - one.0.end <= 2 * CONTEXT) {
            let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
            let (lead, tail) = (first.0.start.min(CONTEXT), (old.len() - last.0.end).min(CONTEXT));
            let in_old = span(first.0.start - lead..last.0.end + tail);
            let in_new = span(first.1.start - lead..last.1.end + tail);
            let _ = writeln!(out, "@@ -{in_old} +{in_new} @@");
            let mut shown = first.0.start - lead;
            for (removed, added) in hunk {
                add_lines(' ', &old[shown..removed.start], out);
                add_lines('-', &old[removed.clone()], out);
                add_lines('+', &new[added.clone()], out);
                self.lines_removed += removed.len() as u64;
                self.lines_added += added.len() as u64;
                shown = removed.end;
            }
            add_lines(' ', &old[shown..shown + tail], out);
        }
    }
}

/// As a hunk's header has it, where no lines at all are placed by the line before them.
fn span(lines: Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn add_lines(mark: char, lines: &[&str], out: &mut String) {
    for line in lines {
        out.push(mark);
        out.push_str(line);
        if !line.ends_with('\n') {
            out.push_str("\n\\ No newline at end of file\n");
        }
    }
}
