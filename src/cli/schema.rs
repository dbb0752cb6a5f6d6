//! `schema`: generates the JSON Schemas that `schemas/` keeps.

mod forms;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema as Node};
use serde_json::{Value, json};

use super::output;
use crate::error::Result;
use crate::harness::Harness;
use crate::plan::credentials::named::Definition;
use crate::plan::policy::PolicyFile;
use crate::plan::tools::definition::Tool;

/// The harness contract's `#[serde(alias)]` names, which schemars passes over.
const ALIASES: [(&str, &str); 6] = [
    ("cli_version", "cliVersion"),
    ("forbidden_args", "forbiddenArgs"),
    ("store_env", "storeEnv"),
    ("deadline_ms", "deadlineMs"),
    ("served_model", "servedModel"),
    ("ending_error", "endingError"),
];

#[derive(clap::Args)]
pub struct Schema {
    /// What the schema describes
    name: Name,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    /// A run's receipt, or a refused launch's
    Receipt,
    /// One line of a run's events
    Event,
    /// A policy file
    Policy,
    /// Your config.toml, or a project's .stockade.toml
    Config,
    /// A JSON write contract
    Contract,
    /// A harness contract
    Harness,
    /// A tool's file
    Tool,
    /// A named credential's file
    Credential,
}

impl Schema {
    pub fn execute(self) -> Result<()> {
        output::json(&match self.name {
            Name::Receipt => generate::<forms::ReceiptFile>("receipt", allow_growth),
            Name::Event => generate::<forms::EventLine>("event", allow_growth),
            Name::Policy => generate::<PolicyFile>("policy", |_| {}),
            Name::Config => config(),
            Name::Contract => generate::<forms::WriteContract>("write contract", |_| {}),
            Name::Harness => generate::<Harness>("harness contract", add_aliases),
            Name::Tool => generate::<Tool>("tool", |_| {}),
            Name::Credential => generate::<Definition>("credential", |_| {}),
        })
    }
}

/// A policy's keys, and one more.
fn config() -> Node {
    let mut schema = generate::<PolicyFile>("config", |_| {});
    let about = "Your defaults, or a project's rules. Paths are relative to the workspace in \
        config.toml, and to the file's directory in .stockade.toml. `~` is the user's HOME.";
    schema.insert("description".into(), about.into());
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        let about = "The policy to use when no option names one. `extends` means the same.";
        let choice = json!({"description": about, "type": ["string", "null"]});
        properties.insert("extends".into(), choice.clone());
        properties.insert("policy".into(), choice);
    }
    schema
}

/// Describes what stockade can read, which for its own files includes those of earlier releases.
fn generate<T: JsonSchema>(title: &str, adjust: fn(&mut Node)) -> Node {
    let settings = SchemaSettings::draft2020_12().for_deserialize();
    let settings = settings.with_transform(RecursiveTransform(tidy));
    let generator = settings.with_transform(RecursiveTransform(adjust)).into_generator();
    let mut schema = generator.into_root_schema_for::<T>();
    schema.insert("title".into(), format!("stockade {title}").into());
    schema
}

/// Drops what is only Rust's: its empty values, its number types and the line ends in comments.
fn tidy(node: &mut Node) {
    node.remove("default");
    node.remove("format");
    if let Some(Value::String(text)) = node.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

/// Admits the values and the types of event that a later release may add.
fn allow_growth(node: &mut Node) {
    if let Some(known) = node.remove("enum") {
        node.insert("examples".into(), known);
    }
    let Some(Value::Array(mut variants)) = node.remove("oneOf") else { return };
    let tags = variants.iter().filter_map(|variant| variant.pointer("/properties/type/const"));
    let tags: Vec<_> = tags.map(|tag| json!({"const": tag})).collect();
    variants.push(if tags.is_empty() {
        json!({"type": "string"})
    } else {
        // A known type must not pass as a new one, or its fields would go unchecked.
        json!({
            "description": "A type that a later release adds.",
            "properties": {"type": {"type": "string", "not": {"anyOf": tags}}},
            "required": ["type"],
        })
    });
    node.insert("anyOf".into(), variants.into());
}

fn add_aliases(node: &mut Node) {
    let Some(Value::Object(properties)) = node.get_mut("properties") else { return };
    for (name, alias) in ALIASES {
        properties.extend(properties.get(name).cloned().map(|same| (alias.into(), same)));
    }
}
