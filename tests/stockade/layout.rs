//! The source's own shape: no modules import each other in a cycle, and the top-level ones import
//! only those that `src/lib.rs` declares after them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A path from the crate's root, one name an item.
type Names = Vec<String>;

/// A crate's modules, each with the paths that its code mentions. It is read as tokens, so that
/// paths inside macros count, and comments and strings do not.
struct Crate {
    mentions: BTreeMap<Names, Vec<Names>>,
    /// The top-level modules, in the order of their declarations.
    order: Vec<String>,
}

impl Crate {
    fn read(src: &Path) -> Self {
        let mut found = Self { mentions: BTreeMap::new(), order: Vec::new() };
        found.read_file(&src.join("lib.rs"), src, &[]);
        found
    }

    /// `dir` holds the files of the module's children.
    fn read_file(&mut self, file: &Path, dir: &Path, module: &[String]) {
        let source = fs::read_to_string(file).unwrap();
        self.read_tokens(source.parse().unwrap(), dir, module);
    }

    fn read_tokens(&mut self, stream: TokenStream, dir: &Path, module: &[String]) {
        self.mentions.entry(module.to_vec()).or_default();
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            rest = match (first, after) {
                (TokenTree::Ident(word), [TokenTree::Ident(name), body, after @ ..])
                    if word == "mod" =>
                {
                    self.read_child(&name.to_string(), body, dir, module);
                    after
                }
                (TokenTree::Ident(word), _) if word == "crate" || word == "super" => {
                    let mut paths = Vec::new();
                    let after = read_paths(rest, module.to_vec(), &mut paths);
                    self.mentions.entry(module.to_vec()).or_default().extend(paths);
                    after
                }
                (TokenTree::Group(group), _) => {
                    self.read_tokens(group.stream(), dir, module);
                    after
                }
                _ => after,
            };
        }
    }

    /// `body` is what follows `mod NAME`: a block, or a semicolon.
    fn read_child(&mut self, name: &str, body: &TokenTree, dir: &Path, parent: &[String]) {
        // Tests may use anything, and the fuzz checks lie outside `src`.
        if name == "tests" || name == "fuzzing" {
            return;
        }
        if parent.is_empty() {
            self.order.push(name.to_owned());
        }
        let module = [parent, &[name.to_owned()]].concat();
        let dir = dir.join(name);
        match body {
            TokenTree::Group(block) => self.read_tokens(block.stream(), &dir, &module),
            _ if dir.join("mod.rs").exists() => self.read_file(&dir.join("mod.rs"), &dir, &module),
            _ => self.read_file(&dir.with_extension("rs"), &dir, &module),
        }
    }

    /// For each module, the siblings that it or anything inside it imports from.
    fn imports(&self) -> BTreeMap<&[String], BTreeSet<&[String]>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (module, paths) in &self.mentions {
            for path in paths {
                // Without a difference, the path leads to the module's own ancestor or descendant.
                let Some(depth) = module.iter().zip(path).position(|(a, b)| a != b) else {
                    continue;
                };
                if self.mentions.contains_key(&path[..=depth]) {
                    imports.entry(&module[..=depth]).or_default().insert(&path[..=depth]);
                }
            }
        }
        imports
    }

    /// The shortest cycle through each module that is in one, given once.
    fn cycles(&self) -> Vec<String> {
        let imports = self.imports();
        let mut cycles = BTreeSet::new();
        for &start in imports.keys() {
            let mut reached = BTreeSet::new();
            let mut routes = std::collections::VecDeque::from([vec![start]]);
            while let Some(mut route) = routes.pop_front() {
                let Some(onward) = imports.get(route[route.len() - 1]) else { continue };
                if onward.contains(start) {
                    let first = (0..route.len()).min_by_key(|&at| route[at]).unwrap();
                    route.rotate_left(first);
                    route.push(route[0]);
                    let names: Vec<_> = route.iter().map(|module| module.join("::")).collect();
                    cycles.insert(names.join(" -> "));
                    break;
                }
                for &next in onward {
                    if reached.insert(next) {
                        routes.push_back([&route[..], &[next]].concat());
                    }
                }
            }
        }
        cycles.into_iter().collect()
    }

    fn upward_imports(&self) -> Vec<String> {
        let rank = |name: &String| self.order.iter().position(|known| known == name);
        let mut upward = Vec::new();
        for (module, imported) in self.imports() {
            let [from] = module else { continue };
            for to in imported.into_iter().flatten() {
                if rank(to) < rank(from) {
                    upward.push(format!("{from} -> {to}"));
                }
            }
        }
        upward
    }
}

/// Reads `a::b::{c, d::e}` from the start of `tokens`, relative to `path`, and returns the rest.
fn read_paths<'a>(
    mut tokens: &'a [TokenTree],
    mut path: Names,
    found: &mut Vec<Names>,
) -> &'a [TokenTree] {
    while let [first, after @ ..] = tokens {
        tokens = after;
        match first {
            TokenTree::Ident(name) if name == "crate" => path.clear(),
            TokenTree::Ident(name) if name == "super" => drop(path.pop()),
            TokenTree::Ident(name) => path.push(name.to_string()),
            TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
                let list: Vec<_> = list.stream().into_iter().collect();
                for item in list.split(|token| is_mark(token, ',')) {
                    read_paths(item, path.clone(), found);
                }
                return tokens;
            }
            _ => break,
        }
        match tokens {
            [one, two, after @ ..] if is_mark(one, ':') && is_mark(two, ':') => tokens = after,
            _ => break,
        }
    }
    found.push(path);
    tokens
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == mark)
}

static PROJECT: LazyLock<PathBuf> = LazyLock::new(|| env!("CARGO_MANIFEST_DIR").into());

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    let mut cycles = Vec::new();
    for src in ["src", "crates/keeper/src"] {
        let found = Crate::read(&PROJECT.join(src));
        assert!(!found.imports().is_empty(), "no import was found in {src}");
        cycles.extend(found.cycles().iter().map(|cycle| format!("{src}: {cycle}")));
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn top_level_imports_point_down_the_list() {
    let upward = Crate::read(&PROJECT.join("src")).upward_imports();
    assert!(upward.is_empty(), "{upward:#?}");
}

fn made_up(files: &[(&str, &str)]) -> Crate {
    let dir = tempfile::tempdir().unwrap();
    for (name, source) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, source).unwrap();
    }
    Crate::read(dir.path())
}

#[test]
fn a_cycle_is_found_however_it_is_spelt_and_only_then() {
    let with_last = |source: &str| {
        made_up(&[
            ("lib.rs", "mod top; mod low;"),
            ("low.rs", "pub struct Low;"),
            ("top/mod.rs", "mod a; mod b; mod c; pub struct Shared; use a::A;"),
            ("top/a.rs", "use super::{Shared, b::{self, B}}; use crate::low::Low;"),
            ("top/b.rs", "mod inner;"),
            ("top/b/inner.rs", "fn f() { println!(\"{}\", super::super::c::C); }"),
            ("top/c.rs", source),
        ])
    };
    for closing in [
        "use crate::top::a::A;",
        "use super::a as other;",
        "use crate::{low, top::a::*};",
        "fn f() -> Vec<super::a::A> { todo!() }",
        "mod inline { use super::super::a; }",
    ] {
        assert_eq!(
            with_last(closing).cycles(),
            ["top::a -> top::b -> top::c -> top::a"],
            "{closing}"
        );
    }
    for harmless in [
        "use super::Shared; pub(super) fn a() {}",
        "/// See [`super::a`].\nconst TEXT: &str = \"crate::top::a\";",
        "#[cfg(test)] mod tests { use crate::top::a; }",
    ] {
        let found = with_last(harmless);
        assert!(found.cycles().is_empty() && found.upward_imports().is_empty(), "{harmless}");
    }
}

#[test]
fn an_upward_import_is_found_without_a_cycle() {
    let found = made_up(&[("lib.rs", "mod top {} mod low { use crate::top::Item; }")]);
    assert_eq!((found.upward_imports(), found.cycles()), (vec!["low -> top".into()], vec![]));
}
