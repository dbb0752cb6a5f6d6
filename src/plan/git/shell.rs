//! Splits a shell line into its simple commands, without running any of it.
//! It knows quotes, variables and substitutions, and takes every other construct for a separator.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

/// Stands in a word for text that is known only when the line runs. No path can hold it.
pub const UNKNOWN: char = '\0';

/// An agent can write the config of a repository that it made, and so nest without end.
const MAX_NESTING: usize = 8;
/// In bytes, for one line. Each assignment could otherwise double a variable's length.
const MAX_EXPANDED: usize = 4096;

/// What a line's expansions stand for.
pub struct Scope<'a> {
    /// The top of the checkout, where git starts the line.
    pub top: &'a str,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

/// The words of each command, those in substitutions included, less assignments and output files.
pub fn commands(line: &str, scope: &Scope) -> Vec<Vec<String>> {
    let input = line.chars().peekable();
    let mut parser =
        Parser { input, scope, assigned: BTreeMap::new(), expanded: 0, commands: Vec::new() };
    parser.list(None, 0);
    parser.commands
}

/// The name and the value, if `word` has the form `NAME=VALUE`.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| !name.is_empty() && name.chars().all(is_in_name))
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn ends_word(c: char) -> bool {
    " \t\n;&|()<>".contains(c)
}

struct Parser<'a> {
    input: Peekable<Chars<'a>>,
    scope: &'a Scope<'a>,
    assigned: BTreeMap<String, String>,
    expanded: usize,
    commands: Vec<Vec<String>>,
}

impl Parser<'_> {
    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.input.next_if(|&c| belongs(c))).collect()
    }

    /// Reads commands up to and including `closer`, or to the end of the line.
    fn list(&mut self, closer: Option<char>, depth: usize) {
        let mut words = Vec::new();
        while let Some(&next) = self.input.peek() {
            if Some(next) == closer {
                self.input.next();
                break;
            }
            match next {
                '#' => _ = self.take_while(|c| c != '\n'),
                // An input file stays among the words, since `sh <file` runs it.
                ' ' | '\t' | '<' => _ = self.input.next(),
                '>' => {
                    self.take_while(|c| ">&| \t".contains(c));
                    self.word(closer, depth);
                }
                _ if ends_word(next) => {
                    self.input.next();
                    self.finish(std::mem::take(&mut words));
                }
                _ => {
                    let word = self.word(closer, depth);
                    let is_descriptor =
                        self.input.peek() == Some(&'>') && word.parse::<u8>().is_ok();
                    if let Some((name, value)) = assignment(&word)
                        && words.is_empty()
                    {
                        self.assigned.insert(name.into(), value.into());
                    } else if !is_descriptor {
                        words.push(word);
                    }
                }
            }
        }
        self.finish(words);
    }

    fn finish(&mut self, words: Vec<String>) {
        if !words.is_empty() {
            self.commands.push(words);
        }
    }

    fn word(&mut self, closer: Option<char>, depth: usize) -> String {
        let (mut word, mut quoted) = (String::new(), false);
        while let Some(c) = self.input.next_if(|&c| quoted || !(ends_word(c) || Some(c) == closer))
        {
            match c {
                '"' => quoted = !quoted,
                '\'' if !quoted => {
                    word += &self.take_while(|c| c != '\'');
                    self.input.next();
                }
                '\\' => word.extend(self.input.next().filter(|&c| c != '\n')),
                '*' | '?' if !quoted => word.push(UNKNOWN),
                '$' | '`' => {
                    let value = match c {
                        '`' => self.substitution('`', depth),
                        _ => self.expansion(depth),
                    };
                    match value {
                        Some(value) if self.expanded + value.len() <= MAX_EXPANDED => {
                            self.expanded += value.len();
                            word += &value;
                        }
                        _ => word.push(UNKNOWN),
                    }
                }
                _ => word.push(c),
            }
        }
        word
    }

    /// The value of what follows a `$`.
    fn expansion(&mut self, depth: usize) -> Option<String> {
        if self.input.next_if_eq(&'(').is_some() {
            return self.substitution(')', depth);
        }
        if self.input.next_if_eq(&'{').is_none() {
            let name = self.take_while(is_in_name);
            return self.variable(&name);
        }
        let inner = self.take_while(|c| c != '}');
        self.input.next();
        match inner.split_once(":-") {
            Some((name, default)) => self.variable(name).or_else(|| Some(default.into())),
            None => self.variable(&inner),
        }
    }

    fn variable(&self, name: &str) -> Option<String> {
        match self.assigned.get(name) {
            Some(value) => Some(value.clone()),
            None if name == "PWD" => Some(self.scope.top.into()),
            None => (self.scope.variable)(name),
        }
    }

    /// Reads a command substitution. Its output is known only if it asks where the checkout is.
    fn substitution(&mut self, closer: char, depth: usize) -> Option<String> {
        if depth == MAX_NESTING {
            return None;
        }
        let start = self.commands.len();
        self.list(Some(closer), depth + 1);
        let top = self.scope.top;
        match self.commands.get(start)?.join(" ").as_str() {
            "pwd" | "git rev-parse --show-toplevel" => Some(top.into()),
            "git rev-parse --git-dir" | "git rev-parse --git-common-dir" => {
                Some(format!("{top}/.git"))
            }
            _ => None,
        }
    }
}
