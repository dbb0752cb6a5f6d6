//! The source's own shape: no modules import each other in a cycle, and the top-level ones import
//! only those that `src/lib.rs` declares after them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

/// A path from the crate's root, one name an item.
type Names = Vec<String>;

/// A crate's modules, each with the paths that its code mentions. It is read as tokens, so that
/// paths inside macros count, and comments and strings do not.
#[derive(Default)]
struct Crate {
    mentions: BTreeMap<Names, Vec<Names>>,
    /// What each name that a `use` brings into a module stands for.
    aliases: BTreeMap<Names, Names>,
    /// The top-level modules, in the order of their declarations.
    order: Vec<String>,
}

/// One path in the source, with the name that a `use` of it would bring in.
struct Mention {
    path: Names,
    name: String,
}

impl Crate {
    fn read(src: &Path) -> Self {
        let mut found = Self::default();
        found.read_file(&src.join("lib.rs"), &[]);
        found
    }

    fn read_file(&mut self, file: &Path, module: &[String]) {
        let source = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.read_tokens(source.parse().unwrap(), file, module);
    }

    fn read_tokens(&mut self, stream: TokenStream, file: &Path, module: &[String]) {
        self.mentions.entry(module.to_vec()).or_default();
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        let mut stated_path = None;
        while let [first, after @ ..] = rest {
            let mut mentions = Vec::new();
            rest = match (first, after) {
                (TokenTree::Ident(word), [TokenTree::Ident(name), body, after @ ..])
                    if word == "mod" =>
                {
                    self.read_child(&name.to_string(), body, stated_path.take(), file, module);
                    after
                }
                (TokenTree::Ident(word), _) if word == "use" => {
                    let after = read_paths(after, module.to_vec(), &mut mentions);
                    for Mention { path, name } in &mentions {
                        self.aliases.insert(child(module, name), path.clone());
                    }
                    after
                }
                (TokenTree::Ident(word), _) if word == "crate" || word == "super" => {
                    read_paths(rest, module.to_vec(), &mut mentions)
                }
                (TokenTree::Group(group), _) => {
                    stated_path = path_attribute(group).or(stated_path);
                    self.read_tokens(group.stream(), file, module);
                    after
                }
                _ => after,
            };
            let paths = mentions.into_iter().map(|mention| mention.path);
            self.mentions.entry(module.to_vec()).or_default().extend(paths);
        }
    }

    /// `body` is what follows `mod NAME` in `file`: a block, or a semicolon.
    fn read_child(
        &mut self,
        name: &str,
        body: &TokenTree,
        stated_path: Option<String>,
        file: &Path,
        parent: &[String],
    ) {
        // Unit tests may use anything.
        if name == "tests" {
            return;
        }
        if parent.is_empty() {
            self.order.push(name.to_owned());
        }
        let module = child(parent, name);
        if let TokenTree::Group(block) = body {
            return self.read_tokens(block.stream(), file, &module);
        }
        let owns_its_directory = file.ends_with("mod.rs") || file.ends_with("lib.rs");
        let dir = if owns_its_directory {
            file.with_file_name(name)
        } else {
            file.with_extension("").join(name)
        };
        let own_file = match stated_path {
            Some(path) => file.with_file_name(path),
            None if dir.join("mod.rs").exists() => dir.join("mod.rs"),
            None => dir.with_extension("rs"),
        };
        self.read_file(&own_file, &module);
    }

    /// Follows `path` through the re-exports of `module`'s ancestors, which could hide a cycle.
    fn resolve<'a>(&'a self, module: &[String], mut path: &'a [String]) -> &'a [String] {
        let mut followed = BTreeSet::new();
        loop {
            let shared = module.iter().zip(path).take_while(|(a, b)| a == b).count();
            let Some(name) = path.get(..=shared) else { return path };
            match self.aliases.get(name) {
                Some(target) if !self.mentions.contains_key(name) && followed.insert(name) => {
                    path = target
                }
                _ => return path,
            }
        }
    }

    /// For each module, the siblings that it or anything inside it imports from.
    fn imports(&self) -> BTreeMap<&[String], BTreeSet<&[String]>> {
        let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
        for (module, paths) in &self.mentions {
            for path in paths {
                let path = self.resolve(module, path);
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
            let mut routes = VecDeque::from([vec![start]]);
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
    found: &mut Vec<Mention>,
) -> &'a [TokenTree] {
    while let [first, after @ ..] = tokens {
        tokens = after;
        match first {
            TokenTree::Ident(name) if name == "crate" => path.clear(),
            TokenTree::Ident(name) if name == "super" => drop(path.pop()),
            TokenTree::Ident(name) if name == "self" => {}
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
    let name = match tokens {
        [TokenTree::Ident(word), name, ..] if word == "as" => name.to_string(),
        _ => path.last().cloned().unwrap_or_default(),
    };
    found.push(Mention { path, name });
    tokens
}

fn child(module: &[String], name: &str) -> Names {
    [module, &[name.to_owned()]].concat()
}

/// The file that `#[path = "..."]` names.
fn path_attribute(group: &Group) -> Option<String> {
    let tokens: Vec<_> = group.stream().into_iter().collect();
    match &tokens[..] {
        [TokenTree::Ident(key), _, TokenTree::Literal(file)]
            if key == "path" && group.delimiter() == Delimiter::Bracket =>
        {
            Some(file.to_string().trim_matches('"').to_owned())
        }
        _ => None,
    }
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == mark)
}

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    let mut cycles = Vec::new();
    for src in ["src", "crates/keeper/src"] {
        let found = Crate::read(&Path::new(PROJECT).join(src));
        assert!(!found.imports().is_empty(), "no import was found in {src}");
        cycles.extend(found.cycles().iter().map(|cycle| format!("{src}: {cycle}")));
    }
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn top_level_imports_point_down_the_list() {
    let upward = Crate::read(&Path::new(PROJECT).join("src")).upward_imports();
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
            (
                "top/mod.rs",
                "mod a; mod b; mod c; pub struct Shared; use a::A; pub use a::B as Renamed;",
            ),
            ("top/a.rs", "use super::{Shared, b::{self, B}}; use crate::low::Low;"),
            ("top/b.rs", "mod inner;"),
            ("top/b/inner.rs", "fn f() { println!(\"{}\", super::super::c::C); }"),
            ("top/c.rs", source),
        ])
    };
    for closing in [
        "use crate::top::a::A;",
        "use super::a as other;",
        "use super::A;",
        "use crate::top::Renamed;",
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
