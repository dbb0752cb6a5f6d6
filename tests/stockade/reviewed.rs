//! A real CLI's run, through everything that a person does with it afterwards.

use serde_json::json;

use crate::real_clis::{CLAUDE, CODEX, Cli, completed};
use crate::support::model::{Model, script};
use crate::support::{Fixture, Who, listed, text};

fn is_reviewed_and_taken_back(cli: &Cli) {
    let (f, mut model) = Model::start(Who::Caller);
    f.host(r"printf 'one\ntwo\n' >edited; echo gone >gone; echo same >old; git add -A");
    let work =
        "sed -i s/two/three/ edited; rm gone; mkdir dir; mv old dir/new; echo x >../outside/file";
    cli.ask(&f, &[&script(json!([{"shell": work}]))]).ok().says("stockade diff ses_");
    let session = completed(&f, &mut model)["session"].clone();
    let diff = f.json(&["diff"]);
    assert_eq!(
        listed(&diff, "files", &["kind", "path"]),
        ["renamed dir/new", "modified edited", "deleted gone"]
    );
    assert!(f.run(&["diff"]).ok().stdout.contains(" one\n-two\n+three\n"));

    f.run(&["undo"]).ok();
    assert_eq!(
        f.host("git status --porcelain; ls"),
        "A  edited\nA  gone\nA  old\nedited\ngone\nold\n"
    );
    f.run(&["verify"]).ok();

    let elsewhere = Fixture::new();
    f.run(&["export", "-o", "../run.bundle"]).ok();
    elsewhere.run(&["verify", &f.at("run.bundle")]).ok();
    elsewhere.run(&["import", &f.at("run.bundle")]).ok();
    assert_eq!(elsewhere.json(&["diff", text(&session)]), diff);
    for (format, holds) in [
        ("html", "three"),
        ("markdown", "outside/file"),
        ("atif", "s/two/three/"),
        ("otlp", "execute_tool"),
    ] {
        let export =
            |f: &Fixture| f.run(&["export", text(&session), "--format", format]).ok().stdout;
        let here = export(&f);
        assert!(here.contains(holds) && here.contains("scripted-model"), "{here}");
        assert_eq!(export(&elsewhere), here);
    }
}

#[test]
fn claude_code() {
    is_reviewed_and_taken_back(&CLAUDE);
}

#[test]
fn codex() {
    is_reviewed_and_taken_back(&CODEX);
}
