//! The hooks of the user's own template, which `git init` and `git clone` copy into a new repository.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Checker, files};
use crate::contract::checked::{View, is_named};
use crate::contract::path::resolve;

/// Git copies a template's file in parts of this size.
const BLOCK: usize = 8 << 10;

impl Checker {
    /// What the templates have in the place of the hook at `path`. A repository from before the run
    /// gets none of them: the user may have taken one out.
    fn in_templates(&self, path: &Path, view: &View) -> Vec<PathBuf> {
        let is_hooks = |dir: &&Path| {
            is_named(dir, "hooks") && dir.parent().is_some_and(|it| view.is_git_dir(it))
        };
        let Some(hooks) = path.ancestors().filter(is_hooks).last() else { return Vec::new() };
        let config = hooks.with_file_name("config");
        let is_new = self.is_runs_config(&config) || matches!(files::kind(&config), Ok(None));
        if !is_new || self.contract.checks.keeps(hooks) {
            return Vec::new();
        }
        let inner = path.strip_prefix(hooks).unwrap_or(path);
        let templates = self.contract.checks.templates.iter();
        let mut found: Vec<_> = templates.map(|dir| dir.join("hooks").join(inner)).collect();
        found.retain(|file| self.is_beyond_run(file));
        found
    }

    fn is_beyond_run(&self, path: &Path) -> bool {
        let is_writable =
            |path: &PathBuf| self.contract.grant_for(path).is_some_and(|it| it.writes());
        path.exists() && resolve(path).is_ok_and(|found| !found.locations().iter().any(is_writable))
    }

    pub(super) fn is_in_template(&self, path: &Path, view: &View) -> bool {
        !self.in_templates(path, view).is_empty()
    }

    fn template_contents(&self, path: &Path, view: &View) -> impl Iterator<Item = Vec<u8>> {
        let real = self.in_templates(path, view).into_iter().flat_map(|file| file.canonicalize());
        real.flat_map(|file| files::read(&file))
    }

    pub(super) fn is_template_hook(&self, path: &Path, content: &[u8], view: &View) -> bool {
        self.template_contents(path, view).any(|hook| hook == content)
    }

    /// Whether git may be part of the way through copying such a hook.
    pub(super) fn starts_template_hook(&self, path: &Path, content: &[u8]) -> bool {
        let is_started = |hook: Vec<u8>| hook.len() > content.len() && hook.starts_with(content);
        content.len().is_multiple_of(BLOCK)
            && self.template_contents(path, &View::default()).any(is_started)
    }

    /// A relative link would lead to another file from its new place, unless it stays among the hooks.
    pub(super) fn is_template_link(&self, path: &Path, target: &[u8], view: &View) -> bool {
        let is_same = |link: &PathBuf| {
            link.read_link().is_ok_and(|found| found.as_os_str().as_bytes() == target)
        };
        let leads_to_same = target.starts_with(b"/") || !target.contains(&b'/');
        leads_to_same && self.in_templates(path, view).iter().any(is_same)
    }
}
