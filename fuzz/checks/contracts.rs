//! The files and rules that decide what a run may do. Input: the kind, then the text.

use std::ffi::OsString;
use std::fs;
use std::net::IpAddr;
use std::path::{Component, Path};
use std::process::Command;

use serde_json::json;

use crate::contract::path::Base;
use crate::contract::{self, Contract, git_config};
use crate::harness::argv::Args;
use crate::harness::invocation::Invocation;
use crate::harness::load::Catalog;
use crate::input;
use crate::plan::hosts::{self, Rule};
use crate::plan::policy::{PolicyFile, Rules};

pub fn check(data: &[u8]) {
    let Some((heading, source)) = super::heading(data) else { return };
    let Some(source) = input::decode(source) else { return };
    let (kind, rest) = heading.split_once(' ').unwrap_or((heading, ""));
    let scratch = || tempfile::tempdir().expect("a directory");
    match kind {
        "write" | "policy" => grants(kind, &source, scratch().path()),
        "harness" => harness(&source, rest, scratch().path()),
        "git" => git(&source, scratch().path()),
        "host" => host(&source, rest),
        _ => {}
    }
}

/// Grants are resolved, and a link planted in the workspace leads none out of it.
fn grants(kind: &str, source: &str, root: &Path) {
    let root = root.canonicalize().expect("a directory");
    let (workspace, outside) = (root.join("workspace"), tempfile::tempdir_in(&root));
    let outside = outside.expect("a directory");
    fs::create_dir_all(workspace.join("docs")).expect("a directory");
    std::os::unix::fs::symlink(outside.path(), workspace.join("link")).expect("a link");
    let base = Base { workspace: &workspace, home: &root };
    let check = |contract: &Contract, is_confined: bool| {
        for path in contract.grants.iter().map(|grant| &grant.path) {
            assert!(path.is_absolute() && path.components().all(|it| it != Component::ParentDir));
            assert!(!(is_confined && path.starts_with(outside.path())));
        }
    };
    if kind == "write" {
        if let Ok(document) = contract::json::parse(source, "file", base) {
            check(&document.contract, document.root == workspace);
        }
        return;
    }
    let written =
        toml::from_str::<PolicyFile>(source).map_err(|it| input::toml_problem(source, &it));
    if let Some(rules) = written.ok().and_then(|it| it.resolve(base, Some("file")).ok()) {
        check(&rules.contract, true);
        // A resume reads them back.
        let stored: Rules = serde_json::from_value(json!(rules)).expect("stored rules");
        assert_eq!(json!(stored), json!(rules));
    }
}

/// A valid contract's stores lie inside HOME, and arguments mean the same once they are put back.
fn harness(source: &str, arguments: &str, dir: &Path) {
    let file = dir.join("cli.toml");
    fs::write(&file, source).expect("a file");
    let Ok(harness) = Catalog::new(dir).load(file.as_os_str()) else { return };
    let mut parts = harness.roots().into_iter().flat_map(Path::components);
    assert!(parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)));
    let argv: Vec<OsString> = arguments.split(' ').map(Into::into).collect();
    let once = Args::parse(&harness.syntax, &argv).to_vec();
    assert_eq!(Args::parse(&harness.syntax, &once).to_vec(), once);
    let mut invocation = Invocation::new(&harness, &argv);
    let _ = (invocation.mode(), invocation.wanted(), invocation.check("file", dir, dir));
    let _ = (invocation.mint("id"), invocation.check_complete());
    invocation.resume("id", &[]);
}

/// Whatever git reads from a config file, we read too.
fn git(source: &str, dir: &Path) {
    let file = dir.join("config");
    fs::write(&file, source).expect("a file");
    let ours = git_config::read(&file).into_iter().map(|it| {
        let names = [it.section, it.subsection, it.key].join(".");
        (names, it.value)
    });
    let mut git = Command::new("git");
    git.args(["config", "--list", "--null", "--file"]).arg(&file).current_dir(dir);
    let listed = git.env("GIT_CONFIG_GLOBAL", "/dev/null").output().expect("git");
    if !listed.status.success() || source.contains('\0') || source.starts_with('\u{feff}') {
        return;
    }
    let listed = String::from_utf8_lossy(&listed.stdout);
    let theirs = listed.split('\0').filter_map(|entry| entry.split_once('\n'));
    // Git's list does not show where a section's name ends, and its versions differ on blanks.
    let plain =
        |names: &str, value: &str| (names.replace('.', ""), value.replace(['\t', '\r'], " "));
    let ours: Vec<_> = ours.map(|(names, value)| plain(&names, &value)).collect();
    assert_eq!(ours, theirs.map(|(names, value)| plain(names, value)).collect::<Vec<_>>());
}

/// A rule means the same once it is stored, and however a host is spelled.
fn host(source: &str, host: &str) {
    let Ok(rule) = source.parse::<Rule>() else { return };
    assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
    assert_eq!(rule.matches(host, 443), rule.matches(&host.to_ascii_uppercase(), 443));
    if let Some(IpAddr::V4(address)) = hosts::literal(host) {
        let mapped = format!("[{}]", address.to_ipv6_mapped());
        assert_eq!(rule.matches(host, 443), rule.matches(&mapped, 443));
    }
}
