//! Keeps a CLI's access token from the programs that it starts. The CLI is given scripts as its
//! shell, its command prefix and its `git`. Each calls [`COMMAND`], which adds a Landlock layer
//! without the token's directory. That layer also closes the CLI's memory and descriptors to them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::context::Context;
use super::environment::Env;
use super::keys::Keys;
use super::paths::RunPaths;
use super::shared_tmp;
use super::sources::{Field, Found, Origin, Sources};
use super::toolchains::find_program;
use crate::contract::{Contract, Protection, Source};
use crate::error::{Context as _, Result};
use crate::harness::{Additions, login};
use crate::text::shell_quote;

/// `stockade COMMAND LIST PROGRAM [ARGUMENT]...`, where the file `LIST` has what stays readable.
pub const COMMAND: &str = "shielded";

/// These are relative to [`RunPaths::shield`].
pub const TOKEN_DIR: &str = "stockade-login";
pub const SCRIPT_DIR: &str = "scripts";
pub const FROZEN_DIR: &str = "frozen";
pub const MEMORY_DIR: &str = "memory";
pub const SAVED_DIR: &str = "saved";
pub const LIST: &str = "scripts/readable";
const PREFIX: &str = "scripts/prefix";
const DIRECT: &str = "scripts/direct";
const ON_PATH: &str = "scripts/path";

#[derive(Clone, Debug)]
pub struct Shield {
    own_prefix: Option<String>,
    shell: PathBuf,
    programs: Vec<String>,
    /// Relative to HOME. See `session::frozen`.
    pub frozen: Vec<PathBuf>,
    /// What to write under [`RunPaths::shield`].
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

fn quote(path: &Path) -> String {
    shell_quote(&path.to_string_lossy())
}

/// The content of [`LIST`]. `contract` must be the one that is launched, which has the real cache.
pub fn readable_list(contract: &Contract, paths: &RunPaths) -> Vec<u8> {
    let token_dir = paths.shield().join(TOKEN_DIR);
    let granted = contract.grants.iter().filter(|grant| !grant.covers(&token_dir));
    let mut readable: Vec<_> = granted.map(|grant| grant.path.clone()).collect();
    for dir in &contract.shared_dirs {
        if token_dir.starts_with(&dir.path) {
            // The supervisor adds each name to the list as the run makes it.
            readable.extend(shared_tmp::spares(dir, paths));
        } else {
            // The agent's own layer still keeps a command to the run's names.
            readable.push(dir.path.clone());
        }
    }
    let mut list = Vec::new();
    for path in readable {
        list.extend(path.as_os_str().as_bytes());
        list.push(0);
    }
    list
}

/// Puts a script in front of each command that the CLI would start directly, in the run's copy of
/// the settings. Returns those in files that the CLI reads as they are.
pub fn wrap_direct_commands(
    contract: &login::Shield,
    sources: &Sources,
    paths: &RunPaths,
    keys: &mut Keys,
) -> Vec<Field> {
    let mut unwrapped = Vec::new();
    let found = contract.direct_commands.iter().flat_map(|it| sources.all(it, ""));
    for Found { field, mut value } in found {
        let command = value["command"].clone();
        let Some(Value::Array(args)) = value.get_mut("args") else { continue };
        if matches!(field.origin, Origin::Uncopied(_)) {
            unwrapped.push(field);
            continue;
        }
        args.insert(0, command);
        value["command"] = paths.shield().join(DIRECT).to_string_lossy().into();
        keys.edit(field, value);
    }
    unwrapped
}

impl Shield {
    pub fn new(contract: &login::Shield, sources: &Sources, context: &Context) -> Self {
        let values = |references: &[String]| -> Vec<String> {
            let found = references.iter().filter_map(|it| sources.all(it, "").into_iter().next());
            found.filter_map(|found| found.text().map(Into::into)).collect()
        };
        let mut shells = values(&contract.shell);
        shells.retain(|shell| contract.shells.iter().any(|name| shell.contains(name)));
        shells.extend(contract.shells.iter().cloned());
        let search = context.env.get("PATH").cloned().unwrap_or_default();
        let find = |name: &String| find_program(name.as_ref(), &search, context.workspace).ok();
        Self {
            own_prefix: values(&contract.prefix).into_iter().next(),
            shell: shells.iter().find_map(find).unwrap_or("/bin/bash".into()),
            programs: contract.programs.clone(),
            frozen: contract.frozen.iter().map(PathBuf::from).collect(),
            files: Vec::new(),
        }
    }

    /// Freezes these too, unless a frozen directory holds them or they would hold a frozen path.
    pub fn freeze(&mut self, mut paths: Vec<PathBuf>) {
        paths.sort();
        for path in paths {
            if !self.frozen.iter().any(|known| path.starts_with(known) || known.starts_with(&path))
            {
                self.frozen.push(path);
            }
        }
    }

    /// The CLI tells one shell from another by its name.
    fn shell_script(&self) -> PathBuf {
        Path::new(SCRIPT_DIR).join(self.shell.file_name().unwrap_or_default())
    }

    pub fn pin(&self, contract: &login::Shield, paths: &RunPaths) -> Result<Additions> {
        let at = |path: &Path| paths.shield().join(path).to_string_lossy().into_owned();
        let pin = contract.pin.with(&[
            ("{login}", &at(TOKEN_DIR.as_ref())),
            ("{prefix}", &at(PREFIX.as_ref())),
            ("{shell}", &at(&self.shell_script())),
        ]);
        pin.step("pin the login's shield")
    }

    /// Protects the frozen paths, composes the scripts, and puts those of the programs on the PATH.
    pub fn complete(
        &mut self,
        contract: &mut Contract,
        paths: &RunPaths,
        env: &mut Env,
    ) -> Result<()> {
        for path in &self.frozen {
            contract
                .protected
                .push(Protection { path: paths.home.join(path), source: Source::Session });
        }

        let root = paths.shield();
        let stockade = std::env::current_exe().step("find stockade's own program")?;
        let shielded = format!("exec {} {COMMAND} {}", quote(&stockade), quote(&root.join(LIST)));
        let on_path = root.join(ON_PATH);
        let script = |setup: &str, command: &str| {
            let own_path = format!("PATH=${{PATH#{}:}}", quote(&on_path));
            format!("#!/bin/sh\n{own_path}\n{setup}\n{shielded} {command} \"$@\"\n").into_bytes()
        };

        // The prefix gets one string. That is for the user's shell if the shell called the
        // prefix, and otherwise it is a hook or a server, for `sh`.
        let shell = quote(&self.shell);
        let setup = format!("export SHELL={shell} STOCKADE_SHELL={shell}");
        self.files.push((self.shell_script(), script(&setup, &shell)));
        let onward = match &self.own_prefix {
            // As Claude Code reads it: a program, and options from the last ` -` on.
            Some(prefix) => match prefix.rsplit_once(" -") {
                Some((program, options)) => format!("{} -{options}", shell_quote(program)),
                None => shell_quote(prefix),
            },
            None => r#""${STOCKADE_SHELL:-/bin/sh}" -c"#.into(),
        };
        self.files.push((PREFIX.into(), script("", &onward)));
        self.files.push((DIRECT.into(), script("", "")));

        let search = env.get("PATH").cloned().unwrap_or_default();
        for name in &self.programs {
            if let Ok(program) = find_program(name.as_ref(), &search, &root) {
                self.files.push((Path::new(ON_PATH).join(name), script("", &quote(&program))));
            }
        }
        let mut path = on_path.into_os_string();
        path.extend([":".as_ref(), search.as_os_str()]);
        env.insert("PATH".into(), path);
        Ok(())
    }
}
