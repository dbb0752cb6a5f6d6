//! Finds the tools' files: the built-in ones, and the user's, which replace those of the same name.

use std::fmt::Display;
use std::path::Path;
use std::sync::LazyLock;

use super::definition::Tool;
use crate::contract::path::{covers, resolve};
use crate::error::{Code, Error, Result};
use crate::files::dir;
use crate::plan::host::Host;
use crate::{input, text};

macro_rules! embed {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../policies/tools/", $name, ".toml")))),*]
    };
}

const BUILT_IN: &[(&str, &str)] = embed!(
    "asdf" "bun" "bundler" "cargo" "cc" "conda" "go" "gpg" "gradle" "java" "maven" "mise" "node"
    "npm" "pip" "playwright" "pnpm" "poetry" "python" "rbenv" "ssh-agent" "tmux" "uv" "xdg" "yarn"
    "zsh"
);

pub fn built_in() -> &'static [Tool] {
    static PARSED: LazyLock<Vec<Tool>> = LazyLock::new(|| {
        let parse = |&(name, source): &(&str, &str)| {
            let tool = toml::from_str(source).expect("the embedded file is valid");
            Tool { name: name.into(), ..tool }
        };
        BUILT_IN.iter().map(parse).collect()
    });
    &PARSED
}

/// The user's tools come last, so that what they set wins.
pub fn load(host: &Host, is_writable: impl Fn(&Path) -> bool) -> Result<Vec<Tool>> {
    let user_dir = host.config_dir.join("tools");
    let mut files: Vec<_> = dir::entries(&user_dir).map(|entry| entry.path()).collect();
    files.sort();
    let mut tools = built_in().to_vec();
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // Editors and archivers leave hidden files beside the real ones.
        let Some(name) = name.strip_suffix(".toml").filter(|name| !name.starts_with('.')) else {
            continue;
        };
        // The directory is protected. What a link in it leads to is not.
        let real_dir = resolve(&user_dir).map_err(|error| invalid(&user_dir, error))?.real;
        let found = resolve(&real_dir.join(format!("{name}.toml")));
        let locations = found.map_err(|error| invalid(&file, error))?.locations();
        if let Some(open) = locations.iter().find(|it| is_writable(it) && !covers(&real_dir, it)) {
            return Err(Code::InvalidPolicy.error(
                format!("{} leads to {}, which an agent can write", file.display(), open.display()),
                "Replace the link with a copy.",
            ));
        }
        if !file.is_file() {
            return Err(invalid(&file, "it is not a file"));
        }
        let source = input::read_file(&file, Code::InvalidPolicy)?;
        let tool: Tool = toml::from_str(&source)
            .map_err(|error| invalid(&file, input::toml_problem(&source, &error)))?;
        tool.check().map_err(|why| invalid(&file, why))?;
        tools.retain(|known| known.name != name);
        tools.push(Tool { name: name.into(), digest: Some(text::sha256(&source)), ..tool });
    }
    Ok(tools)
}

fn invalid(file: &Path, why: impl Display) -> Error {
    let remedy = "Correct the file; docs/tools.md describes each key.";
    Code::InvalidPolicy.error(format!("{}: {why}", file.display()), remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_the_directory_is_built_in_and_valid() {
        let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies/tools");
        let mut files: Vec<_> = dir::entries(&dir).map(|entry| entry.path()).collect();
        files.sort();
        let mut embedded = Vec::new();
        for tool in built_in() {
            assert_eq!(tool.check(), Ok(()), "{}", tool.name);
            embedded.push(dir.join(format!("{}.toml", tool.name)));
        }
        assert_eq!(embedded, files);
    }
}
