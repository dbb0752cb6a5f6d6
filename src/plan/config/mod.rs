//! Reads the rules that lie between the policy and the options: the user's `config.toml`, the
//! project's `.stockade.toml`, and what `allow --save` kept.

pub mod guards;
pub mod project;
mod restrictions;
mod saved;

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::unistd::geteuid;

use self::project::{Place, Version};
use self::restrictions::Author;
use super::host::Host;
use super::layers::{self, ChosenPolicy, Layer, Layers};
use super::options::Options;
use super::policy::{self, Network, PolicyFile, Rules, Written};
use super::protections::protect_by_default;
use crate::contract::path::{covers, resolve};
use crate::contract::{Access, Grant, Source, mistyped};
use crate::error::{Code, Result};
use crate::input;
use crate::text::clip;

const SAVED: &str = "what `allow --save` kept";

/// How much of a file applies.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Whole,
    Restrictions(Author),
}

/// One file on its way to becoming a layer.
struct Input<'a> {
    written: &'a Written,
    policy: PolicyFile,
    source: Source,
    extent: Extent,
    /// What its paths are relative to.
    dir: &'a Path,
}

struct Reader<'a> {
    options: &'a Options,
    host: &'a Host,
    /// For the files that the user wrote or accepted.
    users_extent: Extent,
    layers: Layers,
}

/// The layers of a run with these options, as the files are now.
pub fn read(options: &Options, host: &Host) -> Result<Layers> {
    if options.no_config {
        return Ok(Layers::default());
    }
    let user = read_user_file(host)?;
    let dirs = project::dirs(&options.workspace);
    let places = dirs.into_iter().map(|dir| Place::read(dir, host)).collect::<Result<Vec<_>>>()?;

    let has_contract = options.policy_rules.has_json_contract();
    let users_extent =
        if has_contract { Extent::Restrictions(Author::User) } else { Extent::Whole };
    let mut reader = Reader { options, host, users_extent, layers: Layers::default() };
    if options.has_default_policy {
        reader.choose_policy(user.as_ref(), &places)?;
    }
    if let Some(written) = &user {
        reader.add_user_file(written)?;
    }
    for place in &places {
        reader.add_place(place)?;
    }
    reader.add_saved()?;
    reader.warn_of_added_writes();
    Ok(reader.layers)
}

fn read_user_file(host: &Host) -> Result<Option<Written>> {
    let path = host.config_file();
    if path.symlink_metadata().is_err() {
        return Ok(None);
    } else if !path.is_file() {
        let what = format!("{} is not a regular file, or a link to one", path.display());
        return Err(Code::InvalidPolicy.error(what, "Correct it. --no-config leaves it out."));
    }
    Written::parse_config(input::read_file(&path, Code::InvalidPolicy)?, &path).map(Some)
}

impl Reader<'_> {
    /// The rules so far.
    fn below(&self) -> Rules {
        self.layers.over(self.options.policy_rules.clone(), &self.options.workspace)
    }

    /// The strongest file's choice stands, within that of any accepted version that a run took away.
    fn choose_policy(&mut self, user: Option<&Written>, places: &[Place]) -> Result<()> {
        fn choice(version: &Version) -> Option<&Written> {
            let chooses = version.accepted_in.is_some() && version.written.policy.extends.is_some();
            if chooses { Some(&version.written) } else { None }
        }
        let of_project = places.iter().rev().find_map(|place| choice(place.current.as_ref()?));
        if let Some(written) = of_project {
            self.add_policy(written, Source::Project, self.users_extent)?;
        } else if let Some(written) = user {
            self.add_policy(written, Source::Config, self.users_extent)?;
        }
        for written in places.iter().flat_map(|place| &place.displaced).filter_map(choice) {
            self.add_policy(written, Source::Project, Extent::Restrictions(Author::User))?;
        }
        Ok(())
    }

    fn add_policy(&mut self, chooser: &Written, source: Source, extent: Extent) -> Result<()> {
        let Some(name) = &chooser.policy.extends else { return Ok(()) };
        let (host, workspace) = (self.host, self.options.workspace.as_path());
        let chain = policy::chain(name.as_ref(), &host.config_dir, host).map_err(|error| {
            let key = chooser.choosing_key();
            chooser.error(key, &format!("cannot be used: {}", error.message), &error.remedy)
        })?;
        let mut grants = vec![Grant::new(workspace, Access::Read, Source::Policy)];
        for written in chain.iter().rev() {
            let mut policy = PolicyFile { extends: None, ..written.policy.clone() };
            let granting = PolicyFile {
                write: std::mem::take(&mut policy.write),
                write_markdown: std::mem::take(&mut policy.write_markdown),
                read: std::mem::take(&mut policy.read),
                ..PolicyFile::default()
            };
            grants.extend(written.resolve(granting, host.base(workspace))?.contract.grants);
            self.add(Input { written, policy, source: Source::Policy, extent, dir: workspace })?;
        }
        // A JSON write contract stands in for any policy's grants.
        if self.users_extent != Extent::Whole {
            return Ok(());
        } else if extent != Extent::Whole {
            let chosen = self.layers.policy.as_ref().map(|chosen| &chosen.grants);
            let limit = chosen.unwrap_or(&self.options.policy_rules.contract.grants);
            grants = layers::common_grants(&grants, limit);
        }
        let name = chain.first().map_or(name, |written| &written.origin).clone();
        self.layers.policy = Some(ChosenPolicy { name, source, grants });
        Ok(())
    }

    fn add_user_file(&mut self, written: &Written) -> Result<()> {
        let mut policy = PolicyFile { extends: None, ..written.policy.clone() };
        // In the workspace, the prices would be the project's to choose.
        policy.prices = policy.prices.map(|it| self.host.base(&self.host.config_dir).absolute(&it));
        let (extent, dir) = (self.users_extent, self.options.workspace.as_path());
        let left_out = self.add(Input { written, policy, source: Source::Config, extent, dir })?;
        self.warn_of_contract(&written.origin, &left_out);
        Ok(())
    }

    fn add_place(&mut self, place: &Place) -> Result<()> {
        if let Some(version) = &place.current {
            let origin = &version.written.origin;
            if version.accepted_in.is_some() {
                let left_out = self.add_version(place, version, self.users_extent)?;
                self.warn_of_contract(origin, &left_out);
            } else {
                let waiting =
                    self.add_version(place, version, Extent::Restrictions(Author::Stranger))?;
                if !waiting.is_empty() {
                    let keys = listed(&waiting);
                    let warning = format!("{origin} waits for `stockade trust` to set {keys}");
                    self.layers.warnings.push(warning);
                }
            }
        }
        for version in &place.displaced {
            let author =
                if version.accepted_in.is_some() { Author::User } else { Author::Stranger };
            self.add_version(place, version, Extent::Restrictions(author))?;
        }
        if let Some(version) = place.displaced.first() {
            self.layers.warnings.push(format!(
                "a run changed or removed {}, whose earlier restrictions hold until `stockade trust` drops them",
                version.written.origin
            ));
        }
        Ok(())
    }

    fn add_version(
        &mut self,
        place: &Place,
        version: &Version,
        extent: Extent,
    ) -> Result<Vec<String>> {
        let Version { written, accepted_in, .. } = version;
        let mut policy = written.policy.clone();
        if let Some(accepted_in) = accepted_in {
            policy.extends = None;
            // A worktree has other neighbours than the checkout in which the user accepted `..`.
            let leaves =
                |path: &&mut PathBuf| path.components().any(|it| it == Component::ParentDir);
            for path in widening_paths(&mut policy).into_iter().flatten().filter(leaves) {
                *path = self.host.base(accepted_in).absolute(path);
            }
        }
        // A worktree inside its main checkout gets the same file twice.
        let of_projects = self.layers.all.iter().filter(|layer| layer.source == Source::Project);
        if of_projects.map(|layer| &layer.rules.args).any(|args| *args == policy.args) {
            policy.args.clear();
        }
        // What an outer checkout says of the directory that holds this one is not meant for runs in it.
        let workspace = &self.options.workspace;
        let nearest_root = workspace.ancestors().find(|dir| dir.join(".git").exists());
        if let Some(root) = nearest_root.filter(|root| !covers(root, &place.dir)) {
            for paths in [&mut policy.protect, &mut policy.hide] {
                paths.retain(|path| {
                    !covers(&place.dir.join(path).components().collect::<PathBuf>(), root)
                });
            }
        }
        self.add(Input { written, policy, source: Source::Project, extent, dir: &place.dir })
    }

    fn add_saved(&mut self) -> Result<()> {
        let workspace = &self.options.workspace;
        let policy = saved::rules(workspace, self.host)?;
        let keys = keys_beyond(&policy, &PolicyFile::default());
        if keys.is_empty() || self.users_extent != Extent::Whole {
            self.warn_of_contract(SAVED, &keys);
            return Ok(());
        }
        let mode = self.below().network;
        let written = &Written { origin: SAVED.into(), ..Written::default() };
        let (source, extent) = (Source::Saved, Extent::Whole);
        self.add(Input { written, policy, source, extent, dir: workspace })?;
        // Allowing one host must not shut all the others out.
        let Some(layer) = self.layers.all.last_mut() else { return Ok(()) };
        if mode != Some(Network::None) {
            layer.rules.network = None;
        } else if layer.rules.network.is_some() && self.options.flag_rules.network.is_none() {
            let warning =
                format!("{SAVED} adds hosts to the network `none`; --no-config leaves it out");
            self.layers.warnings.push(warning);
        }
        Ok(())
    }

    /// Returns the keys that were left out, in whole or in part.
    fn add(&mut self, input: Input) -> Result<Vec<String>> {
        let Input { written, mut policy, source, extent, dir } = input;
        let (options, base) = (self.options, self.host.base(dir));
        // The files serve every command, and one with no harness has no usage or model.
        if options.harness.is_none() {
            (policy.max_tokens, policy.max_cost) = (None, None);
            policy.require_model.clear();
        }
        let mut left_out = Vec::new();
        if let Extent::Restrictions(author) = extent {
            // Under a contract, the user's files may widen each other, but not the policy.
            let is_held_by_contract = extent == self.users_extent;
            let below =
                if is_held_by_contract { options.policy_rules.clone() } else { self.below() };
            let part = restrictions::of(&policy, author, &below, base);
            left_out = keys_beyond(&policy, &part);
            policy = part;
        }
        self.drop_redirected(&mut policy, dir, &written.origin);

        let mut rules = written.resolve(policy, base)?;
        let contract = &mut rules.contract;
        let checked = match source {
            // It is written for many projects, so a name may well resemble one in this.
            Source::Config => mistyped::check_spelling(contract, base),
            _ => mistyped::check_protections(contract, base, dir),
        };
        checked.map_err(|error| written.locate(error))?;
        contract.named_protections.clear();
        contract.attribute_to(source);
        if options.is_read_only {
            contract.make_read_only();
        }
        if let (Source::Policy, Some(file)) = (source, &written.file) {
            protect_by_default(contract, base, file);
        }
        let is_users = extent != Extent::Restrictions(Author::Stranger);
        self.layers.all.push(Layer { source, origin: written.origin.clone(), is_users, rules });
        Ok(left_out)
    }

    /// Each launch resolves these paths again, so a link that a run made could lead one elsewhere.
    fn drop_redirected(&mut self, policy: &mut PolicyFile, dir: &Path, origin: &str) {
        let base = self.host.base(dir);
        let granted = self.below().contract.grants.into_iter().filter(Grant::writes);
        let own = policy.write.iter().filter_map(|path| resolve(&base.absolute(path)).ok());
        let mut writable: Vec<_> = granted.map(|grant| grant.path).collect();
        writable.extend(own.map(|found| found.real));
        if !covers(dir, &self.host.home) {
            writable.push(dir.to_owned());
        }
        let mut is_direct = |path: &PathBuf| {
            let links = resolve(&base.absolute(path)).map(|found| found.links).unwrap_or_default();
            let is_exposed = |link: &&PathBuf| {
                writable.iter().any(|area| covers(area, link)) || !is_hosts_own(link, base.home)
            };
            let Some(link) = links.iter().find(is_exposed) else { return true };
            self.layers.warnings.push(format!(
                "{origin}: `{}` is left out, since a run could have made the link {}; name the real path",
                path.display(),
                link.display()
            ));
            false
        };
        for paths in widening_paths(policy) {
            paths.retain(&mut is_direct);
        }
    }

    fn warn_of_contract(&mut self, origin: &str, keys: &[String]) {
        if !keys.is_empty() {
            let keys = listed(keys);
            let warning = format!("{origin} cannot widen a JSON write contract with {keys}");
            self.layers.warnings.push(warning);
        }
    }

    /// Whoever names `read-only` may have forgotten that the files are stronger than any policy.
    fn warn_of_added_writes(&mut self) {
        let Options { workspace, policy, policy_rules, has_default_policy, .. } = self.options;
        let is_added = |grant: &Grant| {
            let given = policy_rules.contract.grant_for(&grant.path);
            let is_wider = given.is_none_or(|given| given.access < grant.access);
            grant.writes() && covers(workspace, &grant.path) && is_wider
        };
        for layer in &self.layers.all {
            if !has_default_policy && layer.rules.contract.grants.iter().any(is_added) {
                self.layers.warnings.push(format!(
                    "{} adds writes in the workspace to the policy `{policy}`; --no-config leaves it out",
                    layer.origin
                ));
            }
        }
    }
}

/// No record says what earlier runs could write. So a link counts as the host's own only where no
/// run has a grant, as in HOME itself and above it, or if it is root's and the runs are not.
fn is_hosts_own(link: &Path, home: &Path) -> bool {
    let dir = link.parent().unwrap_or(link);
    let is_roots = link.symlink_metadata().is_ok_and(|found| found.uid() == 0);
    covers(dir, home) || dir == Path::new("/var") || is_roots && !geteuid().is_root()
}

fn widening_paths(policy: &mut PolicyFile) -> [&mut Vec<PathBuf>; 5] {
    let PolicyFile { write, write_markdown, read, allow_sockets, unprotect, .. } = policy;
    [write, write_markdown, read, allow_sockets, unprotect]
}

/// The keys in which `whole` has something that `part` lacks.
fn keys_beyond(whole: &PolicyFile, part: &PolicyFile) -> Vec<String> {
    let applied = layers::entries(part);
    let mut keys = Vec::new();
    for (key, _) in layers::entries(whole).iter().filter(|entry| !applied.contains(entry)) {
        // What follows the dot is the file's own text.
        keys.push(project::key_as_written(key.split('.').next().unwrap_or(key)).to_owned());
    }
    keys.dedup();
    keys
}

fn listed(keys: &[String]) -> String {
    clip(&keys.iter().map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", "), 200)
}
