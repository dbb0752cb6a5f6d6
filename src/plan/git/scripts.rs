//! The files that a command in git's config would run: its programs, and its interpreters' scripts.
//! What a command only works on, such as the operand of `git add`, is not among them.

use std::path::{Path, PathBuf};

use super::shell::{self, Scope, UNKNOWN};
use crate::plan::host::Host;

// An agent can write the config of a repository that it made, and the next launch reads that.
/// Of wrappers and `sh -c` within one another.
const MAX_NESTING: usize = 16;
/// Of lines that one command hands to `sh -c` or `eval`.
const MAX_LINES: usize = 32;
/// Of files that one command runs.
const MAX_FOUND: usize = 64;

/// Words after which, and after whose options, a command begins.
const WRAPPERS: &[&str] = &[
    "!", "{", "if", "then", "elif", "else", "while", "until", "do", "command", "exec", "env",
    "nice", "nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "xargs", "npx", "bunx",
];
/// Programs that wrap a command after `run` or `exec`.
const RUNNERS: &[&str] = &["bundle", "pdm", "pipenv", "pnpm", "poetry", "uv", "yarn"];
const SHELLS: &[&str] = &[".", "source", "sh", "bash", "dash", "fish", "ksh", "zsh"];
/// Programs that run their first operand, by their names without a version.
const INTERPRETERS: &[&str] = &[
    "Rscript", "bun", "deno", "lua", "node", "perl", "php", "pwsh", "pypy", "python", "ruby",
    "tclsh", "ts-node", "tsx",
];
/// An interpreter's options whose value is the next word, and no script.
const VALUE_OPTIONS: &[&str] = &["-I", "-W", "-X"];
/// Programs that run the file after an option, or commands from it.
const SCRIPT_OPTIONS: &[(&str, &str)] = &[
    ("awk", "-f"),
    ("gawk", "-f"),
    ("java", "-jar"),
    ("nvim", "-u"),
    ("sed", "-f"),
    ("ssh", "-F"),
    ("vim", "-S"),
    ("vim", "-u"),
];

pub struct Scripts<'a> {
    host: &'a Host,
    checkout: &'a Path,
    /// The entries of PATH in which an agent could change a program.
    search: &'a [PathBuf],
    /// Where the last `cd` led.
    dir: PathBuf,
    lines: usize,
    found: Vec<PathBuf>,
}

impl<'a> Scripts<'a> {
    pub fn new(host: &'a Host, checkout: &'a Path, search: &'a [PathBuf]) -> Self {
        Self { host, checkout, search, dir: checkout.to_owned(), lines: 0, found: Vec::new() }
    }

    pub fn of_line(mut self, line: &str) -> Vec<PathBuf> {
        self.line(line, 0);
        self.found
    }

    pub fn of_program(mut self, name: &str) -> Vec<PathBuf> {
        self.program(name);
        self.found
    }

    /// A program that does not exist yet counts if it is named by its path: an agent could make it.
    fn program(&mut self, name: &str) {
        if name.contains('/') {
            return self.file(name, true);
        }
        let candidates = self.search.iter().map(|entry| self.dir.join(entry).join(name));
        self.found.extend(candidates.filter(|path| path.is_file()));
    }

    fn line(&mut self, line: &str, depth: usize) {
        self.lines += 1;
        if self.lines > MAX_LINES {
            return;
        }
        let host = self.host;
        let variable = |name: &str| Some(host.var(name)?.to_str()?.to_owned());
        let scope = Scope { top: &self.checkout.to_string_lossy(), variable: &variable };
        for words in shell::commands(line, &scope) {
            self.command(&words, depth);
        }
    }

    fn command(&mut self, words: &[String], depth: usize) {
        let Some((program, args)) = words.split_first() else { return };
        if depth == MAX_NESTING || self.found.len() >= MAX_FOUND {
            return;
        }
        self.program(program);
        let name = unversioned(program);
        let runs_rest = args.first().is_some_and(|word| word == "run" || word == "exec");
        if name == "cd" {
            self.change_dir(args);
        } else if name == "eval" {
            self.line(&args.join(" "), depth + 1);
        } else if WRAPPERS.contains(&name) {
            self.command(wrapped(args), depth + 1);
        } else if RUNNERS.contains(&name) && runs_rest {
            self.command(wrapped(&args[1..]), depth + 1);
            self.interpreter(name, &args[1..]);
        } else if SHELLS.contains(&name) {
            self.shell(args, depth);
        } else if INTERPRETERS.contains(&name) {
            self.interpreter(name, if runs_rest { &args[1..] } else { args });
        } else {
            for pair in args.windows(2) {
                if SCRIPT_OPTIONS.contains(&(name, &pair[0])) {
                    self.file(&pair[1], true);
                }
            }
        }
    }

    fn change_dir(&mut self, args: &[String]) {
        if let Some(dir) = args.iter().find(|word| !is_option(word))
            && !dir.contains(UNKNOWN)
            && self.dir.as_os_str().len() + dir.len() < libc::PATH_MAX as usize
        {
            self.dir = self.host.base(&self.dir).absolute(dir.as_ref());
        }
    }

    fn shell(&mut self, args: &[String], depth: usize) {
        let mut is_inline = false;
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            if !is_option(arg) {
                return if is_inline { self.line(arg, depth + 1) } else { self.file(arg, true) };
            }
            is_inline |= has_letter(arg, &['c']);
            if has_letter(arg, &['o']) {
                args.next();
            }
        }
    }

    fn interpreter(&mut self, name: &str, args: &[String]) {
        let is_python = matches!(name, "python" | "pypy");
        let inline: &[char] = if is_python { &['c'] } else { &['e', 'E'] };
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            if !is_option(arg) {
                // A bare word that names no file is a subcommand, as in `bun test`.
                return self.file(arg, arg.contains(['/', '.']));
            } else if is_python && arg.ends_with('m') && has_letter(arg, &['m']) {
                let module = args.next().map(|name| name.replace('.', "/")).unwrap_or_default();
                self.file(&format!("{module}.py"), false);
                return self.file(&format!("{module}/__main__.py"), false);
            } else if arg == "--eval" || arg.ends_with(inline) && has_letter(arg, inline) {
                return;
            } else if VALUE_OPTIONS.contains(&arg.as_str()) {
                args.next();
            }
        }
    }

    fn file(&mut self, word: &str, may_be_missing: bool) {
        // git puts the name of the file that it works on in place of `%f`, `%A` and the like.
        if word.is_empty() || word.contains(UNKNOWN) || word.starts_with('%') {
            return;
        }
        let path = self.host.base(&self.dir).absolute(word.as_ref());
        // The last `cd` may have been in a subshell, or in a branch that is not taken.
        let from_top = self.host.base(self.checkout).absolute(word.as_ref());
        if from_top != path && from_top.is_file() {
            self.found.push(from_top);
        }
        if path.metadata().map_or(may_be_missing, |found| found.is_file()) {
            self.found.push(path);
        }
    }
}

/// `python` for `/usr/bin/python3.12`.
fn unversioned(program: &str) -> &str {
    let name = program.rsplit('/').next().unwrap_or(program);
    match name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') {
        "" => name,
        stem => stem,
    }
}

fn is_option(word: &str) -> bool {
    word.starts_with('-')
}

/// Whether a cluster of short options, such as `-euc`, holds one of `letters`.
fn has_letter(option: &str, letters: &[char]) -> bool {
    !option.starts_with("--") && option.contains(letters)
}

/// A wrapper's arguments from where its command begins.
fn wrapped(args: &[String]) -> &[String] {
    let is_wrappers_own = |at: usize| {
        let word = &args[at];
        let is_value = at > 0 && ["-u", "-I", "--with"].contains(&args[at - 1].as_str());
        let is_number = word.starts_with(|c: char| c.is_ascii_digit());
        is_option(word) || is_value || is_number || shell::assignment(word).is_some()
    };
    let start = (0..args.len()).find(|&at| !is_wrappers_own(at));
    &args[start.unwrap_or(args.len())..]
}
