//! A CLI's own flag for another directory grants it, and an option of stockade's after the CLI's
//! name is pointed out.

use serde_json::json;

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::support::model::{Model, script};
use crate::support::{Fixture, Out, Who};

/// Its `claude` prints what it can do with `../extra` and beside it.
fn fixture() -> Fixture {
    let f = Fixture::new();
    f.write("extra/a", "");
    f.write("outside/a", "");
    f.script(
        "bin/claude",
        "exec 2>/dev/null; cat ../extra/a && echo read; touch ../extra/a && echo write
         touch ../extra/.envrc && echo hook; cat ../outside/a && echo neighbour; true",
    );
    f
}

fn claude(f: &Fixture, options: &[&str], args: &[&str]) -> Out {
    f.run(&[options, &["claude"], args].concat())
}

#[test]
fn the_real_clis_write_in_an_added_directory_and_not_beside_it() {
    for cli in [CLAUDE, CODEX] {
        let (f, mut model) = Model::start(Who::Caller);
        f.write("extra/a", "");
        let steps =
            json!([{"shell": "echo in > ../extra/a"}, {"shell": "echo out > ../outside/a"}]);
        cli.ask(&f, &[&script(steps), "--add-dir", "../extra"]).ok();
        completed(&f, &mut model);
        assert_eq!(
            (f.read("extra/a").as_str(), f.denials()),
            ("in\n", vec!["write outside/a 1".into()])
        );
    }
}

#[test]
fn an_added_directory_gets_the_workspaces_access_and_protections() {
    let f = fixture();
    claude(&f, &[], &[]).prints("");
    for args in [&["--add-dir=../extra"][..], &["--add-dir", "../bin", "../extra", "a prompt"]] {
        claude(&f, &[], args).prints("read\nwrite");
    }
    claude(&f, &["--policy", "read-only"], &["--add-dir", "../extra"]).prints("read");
    claude(
        &f,
        &[],
        &["--append-system-prompt", "--add-dir=../extra", "--", "--add-dir", "../extra"],
    )
    .prints("");
}

#[test]
fn a_contract_a_shared_directory_and_a_planted_link_add_nothing() {
    let f = fixture();
    f.write("contract.json", r#"{"execution_root": ".", "allowed_prefixes": ["."]}"#);
    let out = claude(&f, &["--contract", "../contract.json"], &["--add-dir", "../extra"]);
    out.prints("").says("--add-dir ../extra: a write contract grants only what it lists");
    claude(&f, &[], &["--add-dir", ".."])
        .prints("")
        .says(&format!("add `-w {}`", f.root.display()));
    f.sh(&[], "ln -s ../outside planted").ok();
    claude(&f, &[], &["--add-dir", "planted"])
        .refuses("invalid_write_contract", "through the link");
}

#[test]
fn a_list_with_commas_adds_each_directory() {
    let f = fixture();
    f.script("bin/gemini", "true");
    let planned =
        f.run(&["--dry-run", "gemini", "--include-directories", "../extra,../outside"]).ok().stdout;
    for name in ["extra", "outside"] {
        assert!(planned.contains(&format!("write        {} (flag)", f.at(name))), "{planned}");
    }
}

#[test]
fn an_option_after_the_clis_name_gets_a_hint() {
    let f = fixture();
    claude(&f, &[], &["--unattended"]).says("`stockade --unattended claude`");
    claude(&f, &[], &["-p", "x", "--protect=src"]).says("`stockade --protect ... claude`");
    for args in [
        &["--verbose", "-w"][..],
        &["--append-system-prompt", "--unattended"],
        &["mcp", "add", "--env", "A=1"],
    ] {
        let out = claude(&f, &[], args);
        assert!(!out.stderr.contains("comes after"), "{}", out.stderr);
    }
}
