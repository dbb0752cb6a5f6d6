//! The JSON form of a write contract, as orchestrators produce it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::path::{Base, NamedPath};
use super::{Access, Alias, Contract, Grant, Protection, Source, mistyped, repeated_keys};
use crate::error::{Code, Error, Result};
use crate::os_text;

const MAX_DEPTH: usize = 32;

/// The keys without which a run may do more, each with how many slips still count as that key and
/// how the other names for it start.
const RESTRICTING_KEYS: [(&str, usize, &[&str]); 3] = [
    ("protected_paths", 3, &["protect", "deny", "denied", "readonly"]),
    ("markdown_only_prefixes", 3, &["markdown", "writemarkdown"]),
    ("read_roots", 1, &["readroot", "readable"]),
];
/// How the names start of the restrictions that only an option or a policy can give.
const FOREIGN_RESTRICTIONS: [&str; 3] = ["hide", "hidden", "allowhost"];

const KEYS: &[&str] = &[
    "execution_root",
    "allowed_prefixes",
    "markdown_only_prefixes",
    "read_roots",
    "read_path_aliases",
    "dependency_environment",
    "dependency_environments",
    "protected_paths",
];

/// A Python interpreter, and the package whose dependencies it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PythonEnvironment {
    #[serde(with = "os_text")]
    pub interpreter: PathBuf,
    #[serde(with = "os_text")]
    pub package_root: PathBuf,
    #[serde(with = "os_text")]
    pub pythonpath: Vec<PathBuf>,
}

pub struct Document {
    pub root: PathBuf,
    pub contract: Contract,
    pub environments: Vec<PythonEnvironment>,
    pub warnings: Vec<String>,
}

/// Parses and resolves a contract. A relative root is taken from `base`'s workspace.
pub fn parse(source: &str, origin: &str, base: Base) -> Result<Document> {
    crate::input::check_depth(source.as_bytes(), MAX_DEPTH, origin)?;
    repeated_keys::check(source).map_err(|error| invalid(origin, error))?;
    let Ok(fields) = serde_json::from_str::<Map<String, Value>>(source) else {
        return Err(invalid(origin, "expected a JSON object"));
    };
    let reader = Reader { fields: &fields, origin };
    let root = match fields.get("execution_root").and_then(Value::as_str).map(str::trim) {
        Some(root) if !root.is_empty() => {
            base.resolve(root.as_ref(), &reader.at("execution_root"))?
        }
        _ => return Err(invalid(origin, "execution_root must be a string that is not blank")),
    };
    if !root.real.is_dir() {
        let why = format!("execution_root {} is not a directory", root.real.display());
        return Err(invalid(origin, why));
    }
    reader.document(Base { workspace: &root.real, ..base })
}

/// What to say of an unknown key that was plainly meant to restrict the run. Other unknown keys
/// are only warned of, since a contract may be written for other readers too.
fn mistyped_restriction(key: &str) -> Option<String> {
    if KEYS.contains(&key) {
        return None;
    }
    let folded = key.to_lowercase();
    let letters = folded.replace(['_', '-', ' '], "");
    let starts_like = |starts: &[&str]| starts.iter().any(|start| letters.starts_with(start));
    for (known, max_slips, starts) in RESTRICTING_KEYS {
        if strsim::osa_distance(&folded, known) <= max_slips || starts_like(starts) {
            return Some(format!("did you mean `{known}`?"));
        }
    }
    if starts_like(&FOREIGN_RESTRICTIONS) || letters == "network" {
        return Some("that restriction belongs in an option or a policy".into());
    }
    None
}

impl Document {
    /// For a contract that is bound now and used later, when only its resolved form is left.
    pub fn check_protections(&self, home: &Path) -> Result<()> {
        let base = Base { workspace: &self.root, home };
        mistyped::check_protections(&self.contract, base, &self.root)
    }

    /// The contract in its own form again, with every path resolved.
    pub fn resolved(&self) -> Value {
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let paths = |wanted: fn(Access) -> bool| -> Vec<_> {
            self.contract
                .grants
                .iter()
                .filter(|it| wanted(it.access))
                .map(|it| text(&it.path))
                .collect()
        };
        serde_json::json!({
            "execution_root": text(&self.root),
            "allowed_prefixes": paths(|access| access != Access::Read),
            "markdown_only_prefixes": paths(|access| access == Access::Markdown),
            "read_roots": paths(|access| access == Access::Read),
            "read_path_aliases": self.contract.aliases,
            "dependency_environments": self.environments,
            "protected_paths": self.contract.protected.iter().map(|it| text(&it.path)).collect::<Vec<_>>(),
        })
    }
}

struct Reader<'a> {
    fields: &'a Map<String, Value>,
    origin: &'a str,
}

impl Reader<'_> {
    fn document(&self, base: Base) -> Result<Document> {
        for key in self.fields.keys() {
            if let Some(hint) = mistyped_restriction(key) {
                let key = crate::text::clip(key, 80);
                return Err(invalid(self.origin, format!("the key `{key}` is unknown; {hint}")));
            }
        }
        let mut warnings = self.unknown_keys(self.fields, KEYS);
        let grants = |key| -> Result<BTreeSet<PathBuf>> {
            self.strings(key)?.iter().map(|path| base.grant(path, &self.at(key))).collect()
        };
        let (allowed, markdown) = (grants("allowed_prefixes")?, grants("markdown_only_prefixes")?);
        warnings.extend(markdown.difference(&allowed).map(|path| {
            let key = self.at("markdown_only_prefixes");
            format!("{key}: {} is not an allowed prefix, so it grants nothing", path.display())
        }));
        let mut reads = grants("read_roots")?;
        if reads.is_empty() {
            reads.insert(base.workspace.to_owned());
        }

        let mut contract = Contract { aliases: self.aliases(base, &reads)?, ..Contract::default() };
        let access = |path| if markdown.contains(path) { Access::Markdown } else { Access::Write };
        let writes = allowed.iter().map(|path| (path, access(path)));
        let all = writes.chain(reads.iter().map(|path| (path, Access::Read)));
        contract
            .grants
            .extend(all.map(|(path, access)| Grant::new(path, access, Source::Contract)));
        for path in self.strings("protected_paths")? {
            let paths = base.protection(&path, &self.at("protected_paths"))?.into_iter();
            contract
                .protected
                .extend(paths.map(|path| Protection { path, source: Source::Contract }));
            let option = self.at("protected_paths");
            contract.named_protections.push(NamedPath { path, option, beside: None });
        }
        let environments = self.environments(base, &mut warnings)?;
        Ok(Document { root: base.workspace.to_owned(), contract, environments, warnings })
    }

    fn at(&self, key: &str) -> String {
        format!("{}: {key}", self.origin)
    }

    fn unknown_keys(&self, fields: &Map<String, Value>, known: &[&str]) -> Vec<String> {
        let unknown = fields.keys().filter(|key| !known.contains(&key.as_str()));
        let warn = |key: &String| {
            let key = crate::text::clip(key, 80);
            let nearest = known.iter().min_by_key(|known| strsim::levenshtein(known, &key));
            let (origin, nearest) = (self.origin, nearest.unwrap_or(&""));
            format!(
                "{origin}: unknown key `{key}` is ignored; the nearest known key is `{nearest}`"
            )
        };
        unknown.map(warn).collect()
    }

    fn list(&self, key: &str) -> Result<&[Value]> {
        match self.fields.get(key) {
            None | Some(Value::Null) => Ok(&[]),
            Some(Value::Array(list)) => Ok(list),
            Some(_) => Err(invalid(self.origin, format!("{key} must be a list"))),
        }
    }

    fn strings(&self, key: &str) -> Result<Vec<PathBuf>> {
        let paths = self.list(key)?.iter().map(|value| Some(value.as_str()?.trim().into()));
        let paths: Option<_> = paths.collect();
        paths.ok_or_else(|| invalid(self.origin, format!("{key} must be a list of strings")))
    }

    fn absolute(&self, value: Option<&Value>, field: &str) -> Result<PathBuf> {
        let path = value.and_then(Value::as_str).map(|text| Path::new(text.trim()));
        let path = path.filter(|path| path.is_absolute()).map(Path::to_owned);
        path.ok_or_else(|| invalid(self.origin, format!("{field} must be an absolute path")))
    }

    fn aliases(&self, base: Base, reads: &BTreeSet<PathBuf>) -> Result<Vec<Alias>> {
        let key = "read_path_aliases";
        let alias = |pair: &Value| {
            let (source, target) = match pair {
                Value::Array(pair) if pair.len() == 2 => (pair.first(), pair.get(1)),
                Value::Object(pair) => (pair.get("source"), pair.get("target")),
                _ => {
                    return Err(invalid(
                        self.origin,
                        format!("{key} must hold [source, target] pairs"),
                    ));
                }
            };
            let source = self.absolute(source, &format!("each source in {key}"))?;
            let target = self.absolute(target, &format!("each target in {key}"))?;
            let target = base.resolve(&target, &self.at(key))?.real;
            if !reads.contains(&target) {
                let why =
                    format!("{key}: the target {} is not one of read_roots", target.display());
                return Err(invalid(self.origin, why));
            }
            Ok(Alias { source, target })
        };
        self.list(key)?.iter().map(alias).collect()
    }

    fn environments(
        &self,
        base: Base,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<PythonEnvironment>> {
        let mut environments = Vec::new();
        let (one, many) = ("dependency_environment", "dependency_environments");
        let single =
            self.fields.get(one).filter(|value| !value.is_null()).map(|value| (one, value));
        for (key, value) in
            single.into_iter().chain(self.list(many)?.iter().map(|value| (many, value)))
        {
            let Value::Object(fields) = value else {
                return Err(invalid(
                    self.origin,
                    format!("{key}: an environment must be an object"),
                ));
            };
            warnings
                .extend(self.unknown_keys(fields, &["interpreter", "package_root", "pythonpath"]));
            let path = |value, name| self.absolute(value, &format!("{key}.{name}"));
            let granted = |value, name| base.grant(&path(value, name)?, &self.at(key));
            let package_root = granted(fields.get("package_root"), "package_root")?;
            if key == one && package_root != base.workspace {
                return Err(invalid(
                    self.origin,
                    format!("{key}.package_root must equal execution_root"),
                ));
            }
            let entries = match fields.get("pythonpath") {
                None | Some(Value::Null) => Vec::new(),
                Some(Value::Array(entries)) => entries.clone(),
                Some(Value::String(joined)) => {
                    joined.split_terminator(':').map(Value::from).collect()
                }
                Some(other) => vec![other.clone()],
            };
            let pythonpath = entries.iter().map(|entry| granted(Some(entry), "pythonpath"));
            environments.push(PythonEnvironment {
                pythonpath: pythonpath.collect::<Result<_>>()?,
                interpreter: path(fields.get("interpreter"), "interpreter")?,
                package_root,
            });
        }
        Ok(environments)
    }
}

fn invalid(origin: &str, why: impl Display) -> Error {
    let remedy = "Correct the contract; docs/contracts.md describes each key.";
    Code::InvalidWriteContract.error(format!("{origin}: {why}"), remedy)
}
