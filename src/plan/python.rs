//! A contract's Python environments: the interpreter, its packages, and the sources of its
//! editable installs. They are read from the files, since running the interpreter would be unconfined.

use std::path::{Path, PathBuf};

use super::toolchains::Toolchains;
use super::trust::Trust;
use crate::contract::json::PythonEnvironment;
use crate::error::{Code, Result};
use crate::files::dir;
use crate::input::read_regular;

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir::entries(dir).map(|entry| entry.path())
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension == wanted)
}

/// The paths to make readable. `trust` knows what this run can write.
pub fn reads(
    environments: &[PythonEnvironment],
    trust: &Trust,
    warnings: &mut Vec<String>,
) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for environment in environments {
        paths.extend(reads_of(environment, trust, warnings)?);
    }
    Ok(paths)
}

fn reads_of(
    environment: &PythonEnvironment,
    trust: &Trust,
    warnings: &mut Vec<String>,
) -> Result<Vec<PathBuf>> {
    let PythonEnvironment { interpreter, package_root, pythonpath } = environment;
    let failed = |why: &str| {
        let what = format!(
            "the dependency environment of {} cannot be looked up: {why}",
            interpreter.display()
        );
        Code::InvalidWriteContract
            .error(what, "Correct the contract, or create the environment first.")
    };
    let real = interpreter
        .canonicalize()
        .ok()
        .filter(|real| real.is_file())
        .ok_or_else(|| failed("there is no such file"))?;
    if !package_root.is_dir() {
        return Err(failed("its package_root is not a directory"));
    }
    let prefix_of = |program: &Path| Some(program.parent()?.parent()?.to_owned());
    let venv = prefix_of(interpreter).filter(|prefix| prefix.join("pyvenv.cfg").is_file());
    let prefix = venv.clone().or_else(|| prefix_of(&real)).unwrap_or_default();
    let versions = entries(&prefix.join("lib")).filter(|dir| {
        dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"py"))
    });
    let sites: Vec<_> = versions
        .flat_map(|dir| ["site-packages", "dist-packages"].map(|name| dir.join(name)))
        .filter(|dir| dir.is_dir())
        .collect();
    if sites.is_empty() {
        return Err(failed("it has no site-packages directory"));
    }

    let mut tools = Toolchains::none(trust);
    if let Some(venv) = &venv {
        for part in ["bin", "lib", "pyvenv.cfg"].map(|part| venv.join(part)) {
            // A link among these could lead anywhere.
            if !part.is_symlink() {
                tools.read(&part);
            }
        }
    }
    // The interpreter's link may be an earlier run's, so it must at least lead to a Python.
    if real.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"py")) {
        tools.install_of(interpreter);
    }
    for file in sites.iter().flat_map(|site| entries(site)) {
        let sources =
            sources_named_in(&file).into_iter().filter_map(|source| source.canonicalize().ok());
        for source in sources.filter(|source| !source.starts_with(trust.workspace)) {
            let is_hidden = source
                .strip_prefix(&trust.host.home)
                .is_ok_and(|inner| inner.as_os_str().as_encoded_bytes().starts_with(b"."));
            let (is_in_workspace, names) = (
                file.starts_with(trust.workspace),
                format!("{} names {}", file.display(), source.display()),
            );
            let is_trusted = trust.follow(&file).is_some_and(|file| !trust.is_writable(&file))
                && !(is_in_workspace && is_hidden);
            if is_trusted && holds_python(&source) {
                tools.read(&source);
                if is_in_workspace {
                    warnings.push(format!("{names}, which is therefore readable"));
                }
            } else {
                warnings
                    .push(format!("{names}, and an agent may have written it; grant that with -r"));
            }
        }
    }
    Ok(tools
        .reads
        .into_iter()
        .chain([package_root.clone()])
        .chain(pythonpath.iter().cloned())
        .collect())
}

/// The directories and modules that a file in `site-packages` adds to the import path.
fn sources_named_in(file: &Path) -> Vec<PathBuf> {
    let is_finder = has_extension(file, "py")
        && file
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"__editable__"));
    let is_list = has_extension(file, "pth") || has_extension(file, "egg-link");
    if !is_finder && !is_list {
        return Vec::new();
    }
    let text = read_regular(file).unwrap_or_default();
    let lines = text.lines().map(str::trim);
    if is_finder {
        let mappings =
            lines.filter(|line| line.starts_with("MAPPING") || line.starts_with("NAMESPACES"));
        let paths =
            mappings.flat_map(|line| line.split(['\'', '"'])).filter(|part| part.starts_with('/'));
        // A single module is named without its extension.
        return paths
            .map(
                |path| {
                    if Path::new(path).exists() { path.into() } else { format!("{path}.py").into() }
                },
            )
            .collect();
    }
    let paths = lines.filter(|line| {
        !line.is_empty() && *line != "." && !line.starts_with('#') && !line.starts_with("import ")
    });
    paths.map(|line| file.with_file_name(line)).collect()
}

/// Whether there is Python to import there, which keeps a planted line from naming just anything.
fn holds_python(source: &Path) -> bool {
    let is_module = |path: &Path| has_extension(path, "py") || has_extension(path, "so");
    is_module(source)
        || entries(source)
            .any(|path| is_module(&path) || entries(&path).any(|inner| is_module(&inner)))
}
