//! Splits a CLI's arguments into flags, values and words, so that they can be checked and edited
//! without mistaking a prompt for an option. Untouched arguments come back byte for byte.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::definition::{Harness, Syntax};

/// Programs whose first operand is the thing that they run.
const LAUNCHERS: &[&str] = &[
    "bash", "bun", "bunx", "dash", "deno", "node", "npx", "perl", "python", "python3", "ruby",
    "sh", "uvx", "zsh",
];

#[derive(Clone, Debug)]
pub struct Item {
    /// The flag, or `None` for a subcommand or operand.
    pub flag: Option<String>,
    /// The flag's first value, or the word itself.
    pub value: Option<OsString>,
    raw: Vec<OsString>,
    /// The CLI would take a word that followed for another value.
    is_open: bool,
}

impl Item {
    /// A name such as `--mode=rpc` asks for that value too.
    pub fn is_flag(&self, names: &[String]) -> bool {
        let Some(flag) = self.flag.as_deref() else { return false };
        let with_value = self.text().map(|value| (flag, value));
        let has_value = |name: &str| with_value.is_some() && name.split_once('=') == with_value;
        names.iter().any(|name| name == flag || has_value(name))
    }

    pub fn is_word(&self, names: &[String]) -> bool {
        self.flag.is_none() && names.iter().any(|name| self.value.as_deref() == Some(name.as_ref()))
    }

    /// All of a flag's values.
    pub fn values(&self) -> &[OsString] {
        if self.raw.len() > 1 { &self.raw[1..] } else { self.value.as_slice() }
    }

    pub fn edit_values(&mut self, edit: impl Fn(&OsStr) -> OsString) {
        if self.raw.len() > 1 {
            for value in &mut self.raw[1..] {
                *value = edit(value);
            }
            self.value = self.raw.get(1).cloned();
        } else if let (Some(flag), Some(value)) = (&self.flag, &mut self.value) {
            *value = edit(value);
            self.raw = vec![[OsStr::new(flag), value.as_os_str()].join(OsStr::new("="))];
        }
    }

    pub fn text(&self) -> Option<&str> {
        self.value.as_deref()?.to_str()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Args {
    pub items: Vec<Item>,
    /// `--` and what follows it.
    tail: Vec<OsString>,
}

impl Args {
    pub fn parse(syntax: &Syntax, args: &[impl AsRef<OsStr>]) -> Self {
        let mut parsed = Self::default();
        let mut rest = args.iter().map(|arg| arg.as_ref().to_owned()).peekable();
        while let Some(arg) = rest.next() {
            if arg == "--" {
                parsed.tail = std::iter::once(arg).chain(rest).collect();
                break;
            }
            if !is_flag(&arg) {
                let value = Some(arg.clone());
                parsed.items.push(Item { flag: None, value, raw: vec![arg], is_open: false });
                continue;
            }
            parsed.items.extend(split_flags(syntax, arg));
            let Some(item) = parsed.items.last_mut().filter(|item| item.value.is_none()) else {
                continue;
            };
            if item.is_flag(&syntax.value_flags) {
                item.raw.extend(rest.next());
            } else if item.is_flag(&syntax.optional_value_flags) {
                item.raw.extend(rest.next_if(|next| !is_flag(next)));
                item.is_open = item.raw.len() == 1;
            } else if item.is_flag(&syntax.list_flags) {
                item.raw.extend(std::iter::from_fn(|| rest.next_if(|next| !is_flag(next))));
                item.is_open = true;
            }
            item.value = item.raw.get(1).cloned();
        }
        parsed
    }

    pub fn to_vec(&self) -> Vec<OsString> {
        self.items.iter().flat_map(|item| &item.raw).chain(&self.tail).cloned().collect()
    }

    /// The positions of the words.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        (0..self.items.len()).filter(|&at| self.items[at].flag.is_none())
    }

    /// The position of one of `names`, as a flag or as the subcommand.
    pub fn find(&self, names: &[String]) -> Option<usize> {
        let subcommand = self.words().next().filter(|&at| self.items[at].is_word(names));
        subcommand.or_else(|| self.items.iter().position(|item| item.is_flag(names)))
    }

    /// Removes these flags and returns them.
    pub fn take(&mut self, names: &[String]) -> Vec<Item> {
        let taken = self.items.extract_if(.., |item| item.is_flag(names)).collect();
        // One of them may have stood between an open flag and the prompt.
        let swallows = |pair: &[Item]| pair[0].is_open && pair[1].flag.is_none();
        while let Some(at) = self.items.windows(2).position(swallows) {
            self.items.swap(at, at + 1);
        }
        taken
    }

    pub fn insert(&mut self, at: usize, syntax: &Syntax, args: &[impl AsRef<OsStr>]) {
        self.items.splice(at..at, Self::parse(syntax, args).items);
    }

    /// Adds arguments at the end, but before any `--`.
    pub fn push(&mut self, syntax: &Syntax, args: &[impl AsRef<OsStr>]) {
        self.insert(self.items.len(), syntax, args);
    }
}

fn is_flag(arg: &OsStr) -> bool {
    arg.len() > 1 && arg.as_bytes().starts_with(b"-")
}

/// One item for `--name[=value]`, and one for each letter of `-abc[value]`.
fn split_flags(syntax: &Syntax, arg: OsString) -> Vec<Item> {
    let owned = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
    let item = |name: &[u8], value: Option<&[u8]>, raw: OsString| Item {
        flag: Some(String::from_utf8_lossy(name).into_owned()),
        value: value.map(owned),
        raw: vec![raw],
        is_open: false,
    };
    let bytes = arg.as_bytes();
    let valued = [&syntax.value_flags, &syntax.optional_value_flags, &syntax.list_flags];
    let takes_value =
        |letter: u8| valued.into_iter().flatten().any(|flag| flag.as_bytes() == [b'-', letter]);
    let last = (1..bytes.len()).find(|&at| takes_value(bytes[at])).unwrap_or(bytes.len() - 1);
    // A CLI whose grammar is unknown may have long flags with one dash.
    let whole = syntax.whole_flags || syntax.value_flags.is_empty();
    if whole || !bytes[1..=last].iter().all(u8::is_ascii_alphabetic) {
        let mut parts = bytes.splitn(2, |&byte| byte == b'=');
        return vec![item(parts.next().unwrap_or_default(), parts.next(), arg.clone())];
    }
    let letters = (1..=last).map(|at| {
        let attached = if at == last { &bytes[at + 1..] } else { &[] };
        let value = match attached {
            [] => None,
            [b'=', value @ ..] | value => Some(value),
        };
        item(&[b'-', bytes[at]], value, owned(&[&[b'-', bytes[at]], attached].concat()))
    });
    letters.collect()
}

/// How many of `argv`'s entries start the CLI: more than one behind a wrapper such as `npx`.
pub fn program_len(harness: &Harness, argv: &[OsString]) -> usize {
    let name = |arg: &OsString| Some(Path::new(arg).file_name()?.to_str()?.to_owned());
    let names_cli = |arg: &OsString| {
        let name = name(arg).unwrap_or_default();
        let is_suffix = |rest: &str| {
            rest.starts_with('@') || ["", ".js", ".mjs", ".cjs", ".exe", ".sh"].contains(&rest)
        };
        let is_one_word = !arg.as_bytes().contains(&b' ') || arg.as_bytes().starts_with(b"/");
        is_one_word
            && harness
                .commands
                .iter()
                .any(|known| name.strip_prefix(known.as_str()).is_some_and(is_suffix))
    };
    let launches = argv.first().and_then(name).is_some_and(|name| LAUNCHERS.contains(&&*name));
    let operand = if launches { (1..argv.len()).find(|&at| !is_flag(&argv[at])) } else { None };
    // The CLI's own arguments may mention its name too, so the search ends where they begin.
    let Syntax { value_flags, list_flags, headless, .. } = &harness.syntax;
    let is_clis = |arg: &OsString| {
        [value_flags, list_flags, headless].into_iter().flatten().any(|known| arg == known.as_str())
    };
    let end = (operand.unwrap_or(0) + 1..argv.len()).find(|&at| is_clis(&argv[at]));
    argv[..end.unwrap_or(argv.len())].iter().position(names_cli).or(operand).unwrap_or(0) + 1
}
