//! Reads and writes git's config files as data.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Setting {
    /// In lower case, as is `key`.
    pub section: String,
    pub subsection: String,
    pub key: String,
    pub value: String,
}

impl Setting {
    /// A setting by its whole name, such as `filter.lfs.clean`.
    pub fn named(name: &str, value: &str) -> Option<Self> {
        let (head, key) = name.rsplit_once('.')?;
        let (section, subsection) = head.split_once('.').unwrap_or((head, ""));
        Some(Self {
            section: section.to_lowercase(),
            subsection: subsection.into(),
            key: key.to_lowercase(),
            value: value.into(),
        })
    }

    /// As `git config` takes it. The subsection may be a URL with a password.
    pub fn full_name(&self) -> String {
        let Self { section, subsection, key, .. } = self;
        if subsection.is_empty() {
            format!("{section}.{key}")
        } else {
            format!("{section}.{subsection}.{key}")
        }
    }
}

type Input<'a> = Peekable<Chars<'a>>;

const BLANKS: [char; 3] = [' ', '\t', '\r'];

/// The file's settings in order; none if it cannot be read.
pub fn read(path: &Path) -> Vec<Setting> {
    parse(&crate::input::read_regular(path).unwrap_or_default())
}

/// A file that git accepts means here what it means to git, or a hook could go unprotected.
pub fn parse(source: &str) -> Vec<Setting> {
    scan(source, &mut true)
}

/// `None` for a file that git would refuse, in which a part of a value could pass for a key.
/// A name in the old form `[section.name]` is split as git splits it.
pub fn parse_strictly(source: &str) -> Option<Vec<Setting>> {
    let mut is_valid = !source.contains('\0');
    let mut settings = scan(source, &mut is_valid);
    for setting in &mut settings {
        is_valid &= setting.section.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        if let Some((section, old)) = setting.section.clone().split_once('.') {
            let dot = if setting.subsection.is_empty() { "" } else { "." };
            setting.subsection = format!("{old}{dot}{}", setting.subsection);
            setting.section = section.into();
        }
    }
    // Git has no use for a key outside a section, and there is no way to write one after another.
    settings.retain(|setting| !setting.section.is_empty());
    is_valid.then_some(settings)
}

/// A config that has these settings, in this order.
pub fn render<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let (mut text, mut last_header) = (String::new(), String::new());
    for Setting { section, subsection, key, value } in settings {
        let header = match subsection.as_str() {
            "" => format!("[{section}]\n"),
            _ => format!("[{section} \"{}\"]\n", escape(subsection)),
        };
        if header != last_header {
            text.push_str(&header);
            last_header = header;
        }
        // Other programs read these files too, and not all of them know quotes.
        let needs_quotes = value.contains(['#', ';', '\t', '\r']) || value.trim() != value;
        let quote = if needs_quotes { "\"" } else { "" };
        text.push_str(&format!("\t{key} = {quote}{}{quote}\n", escape(value)));
    }
    text
}

/// Clears `is_valid` at anything that git would refuse, and reads on.
fn scan(source: &str, is_valid: &mut bool) -> Vec<Setting> {
    let source = source.replace("\r\n", "\n");
    let input = &mut source.chars().peekable();
    let (mut section, mut subsection) = (String::new(), String::new());
    let mut settings = Vec::new();
    while let Some(first) = input.next() {
        match first {
            '#' | ';' => _ = take(input, |c| c != '\n'),
            '[' => {
                (section, subsection) = header(input);
                *is_valid &= input.next_if_eq(&']').is_some();
            }
            _ if first.is_ascii_alphabetic() => {
                let rest = take(input, |c| c.is_ascii_alphanumeric() || c == '-');
                take(input, |c| BLANKS.contains(&c));
                let has_value = input.next_if_eq(&'=').is_some();
                *is_valid &= has_value || input.peek().is_none_or(|&c| c == '\n');
                settings.push(Setting {
                    section: section.clone(),
                    subsection: subsection.clone(),
                    key: format!("{first}{rest}").to_lowercase(),
                    value: if has_value { value(input, is_valid) } else { "true".into() },
                });
            }
            _ => *is_valid &= first.is_ascii_whitespace(),
        }
    }
    settings
}

/// Whether a line is one that git would write: a whole header, a whole setting, or a comment.
/// No reading of such a line can differ from git's.
pub fn is_plain(line: &[u8]) -> bool {
    let Ok(line) = str::from_utf8(line) else { return false };
    let line = line.trim_matches(BLANKS);
    if line.contains(|c: char| c.is_control() && c != '\t' || c == char::REPLACEMENT_CHARACTER) {
        return false;
    }
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    if let Some(header) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let Some((section, quoted)) = header.split_once(" \"") else { return is_name(header) };
        let is_whole = |name: &str| !name.is_empty() && !name.contains(['"', '\\']);
        return is_name(section) && quoted.strip_suffix('"').is_some_and(is_whole);
    }
    let Some((key, value)) = line.split_once('=').filter(|_| !line.starts_with(['#', ';'])) else {
        return line.is_empty() || line.starts_with(['#', ';']) || is_name(line);
    };
    let unescaped = ["\\\\", "\\\"", "\\n", "\\t"]
        .iter()
        .fold(value.to_owned(), |rest, it| rest.replace(it, " "));
    is_name(key.trim_matches(BLANKS))
        && !unescaped.contains('\\')
        && unescaped.matches('"').count() % 2 == 0
}

fn take(input: &mut Input, belongs: impl Fn(char) -> bool) -> String {
    std::iter::from_fn(|| input.next_if(|&c| belongs(c))).collect()
}

fn header(input: &mut Input) -> (String, String) {
    let name = take(input, |c| !"]\"\n".contains(c)).trim().to_lowercase();
    let mut detail = String::new();
    if input.next_if_eq(&'"').is_some() {
        while let Some(c) = input.next().filter(|c| !"\"\n".contains(*c)) {
            detail.extend(if c == '\\' { input.next() } else { Some(c) });
        }
    }
    (name, detail)
}

/// A value without its quotes, escapes, outer blanks and trailing comment.
fn value(input: &mut Input, is_valid: &mut bool) -> String {
    let (mut value, mut end, mut quoted) = (String::new(), 0, false);
    while let Some(c) = input.next().filter(|&c| c != '\n') {
        match c {
            '"' => quoted = !quoted,
            '\\' => value.extend(input.next().filter(|&c| c != '\n').map(|c| match c {
                'n' => '\n',
                't' => '\t',
                'b' => '\u{8}',
                other => {
                    *is_valid &= ['"', '\\'].contains(&other);
                    other
                }
            })),
            _ if quoted => value.push(c),
            '#' | ';' => {
                take(input, |c| c != '\n');
                break;
            }
            _ if BLANKS.contains(&c) => {
                if !value.is_empty() {
                    value.push(c);
                }
                continue;
            }
            _ => value.push(c),
        }
        end = value.len();
    }
    *is_valid &= !quoted;
    value.truncate(end);
    value
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_means_what_it_means_to_git() {
        for (source, expected) in [
            ("[core]\n# see C:\\\nhooksPath = h", "core||hookspath|h"),
            ("[core]\n# hooksPath = h", ""),
            ("[a][core]hooksPath=h", "core||hookspath|h"),
            ("[includeIf \"gitdir:[ab]/\"]\npath = p", "includeif|gitdir:[ab]/|path|p"),
            ("[core]\r\nhooksPath = a\\\r\nb ; c\r\n", "core||hookspath|ab"),
            ("[core]\nhooksPath = \" a#\\t\"\u{a0} ", "core||hookspath| a#\t\u{a0}"),
            ("[a]\nb = c\\\\\nd\ne =", "a||b|c\\ & a||d|true & a||e|"),
        ] {
            let settings = super::parse(source).into_iter();
            let found = settings.map(|it| [it.section, it.subsection, it.key, it.value].join("|"));
            assert_eq!(found.collect::<Vec<_>>().join(" & "), expected, "{source:?}");
        }
    }
}
