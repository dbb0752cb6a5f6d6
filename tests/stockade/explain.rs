//! `explain` and `suggest`.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::support::table::{DENIED, Fails, Works, table};
use crate::support::{Fixture, text};

#[test]
fn explain_names_the_rule_and_a_flag_that_works() {
    let f = Fixture::new();
    f.write("outside/a file", "");
    f.write("ws/code.py", "");
    let options = ["--policy", "docs", "--protect", "mine.md"];
    let paths = ["a.md", "code.py", "../outside/a file", ".envrc", "mine.md", "../state/x"];
    let answers = f.json(&[&["explain"], &options[..], &paths].concat());
    let column = |name: &str| {
        answers.as_array().unwrap().iter().map(|answer| answer[name].clone()).collect::<Vec<_>>()
    };
    assert_eq!(column("read"), [true, true, false, true, true, false]);
    assert_eq!(column("write"), [true, false, false, false, false, false]);
    let outside = format!("-w '{}'", f.at("outside/a file"));
    assert_eq!(
        json!(column("write_flag")),
        json!([null, "-w code.py", outside, "--unprotect .envrc -w .envrc", null, null])
    );
    assert!(
        text(&answers[1]["rule"]).starts_with("Markdown only")
            && text(&answers[4]["rule"]).ends_with("mine.md (flag)")
    );
    assert!(
        f.run(&["explain", "../outside/a file"])
            .ok()
            .stdout
            .contains("read   no; allow it with -r ")
    );

    let stockade = crate::support::tools::stockade().display();
    for (index, path) in paths.iter().enumerate().take(4).skip(1) {
        f.host(&format!(
            "{stockade} run --policy docs {} sh -c 'echo >\"{path}\"'",
            text(&answers[index]["write_flag"])
        ));
    }
    assert_eq!(f.json(&["explain", "--enforcement", "landlock", ".envrc"])[0]["write"], true);
}

#[test]
fn the_suggested_policy_allows_what_was_refused_and_no_protected_path() {
    let f = Fixture::new();
    let _socket = std::os::unix::net::UnixListener::bind(f.path("outside/socket")).unwrap();
    let suggestible = [
        ("echo >../outside/log", DENIED),
        ("echo >'~code.py'", DENIED),
        ("mkdir ../outside/dir", DENIED),
        ("probe connect ../outside/socket", Fails("EACCES")),
    ];
    let unchanged = [("echo >a.md", Works), ("echo >.envrc", DENIED), ("echo >../state/x", DENIED)];
    table(&f, &["--policy", "docs"], &[&suggestible[..], &unchanged].concat());
    let suggestion = f.run(&["suggest"]).ok().stdout;
    assert!(
        suggestion.contains("--unprotect .envrc") && suggestion.contains("--trace-reads"),
        "{suggestion}"
    );
    assert_eq!(f.json(&["suggest"])["left_out"].as_array().unwrap().len(), 2);
    f.write("suggested.toml", suggestion);
    let allowed = suggestible.map(|(command, _)| (command, Works));
    table(
        &f,
        &["--policy", "../suggested.toml"],
        &[&allowed[..], &unchanged, &[("echo >other.py", DENIED)]].concat(),
    );

    f.sh(&["--enforcement", "landlock"], "true").ok();
    f.run(&["suggest"]).refuses("enforcement_unavailable", "not observed");
}

/// A path of up to three segments, from few enough names that rules and files often meet.
fn path() -> impl Strategy<Value = String> {
    let dirs =
        prop::collection::vec(prop::sample::select(&["a/", "ab/", "é b/", "link/"][..]), 0..3);
    let name = prop::sample::select(
        &["a", "ab", "é b", "link", "x.md", "y.MARKDOWN", "x.md.bak", "z.py"][..],
    );
    (prop::sample::select(&["", "", "", "../outside/"][..]), dirs, name)
        .prop_map(|(root, dirs, name)| format!("{root}{}{name}", dirs.concat()))
}

fn paths(most: usize) -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(path(), 0..most)
}

proptest! {
    #![proptest_config(Config { cases: 60, rng_seed: RngSeed::Fixed(7), failure_persistence: None, max_shrink_iters: 50, ..Config::default() })]

    #[test]
    fn explain_and_real_writes_agree(
        tree in paths(8),
        link in prop::sample::select(&["a", "ab/a", "x.md", "../outside/a"][..]),
        allowed in paths(5),
        markdown in prop::collection::vec(any::<bool>(), 6),
        whole in any::<bool>(),
        protected in paths(3),
        questions in prop::collection::vec(path(), 30),
    ) {
        let f = Fixture::new();
        f.host("mkdir -p a ab/a ../outside/a");
        f.link("ws/link", link);
        let is_file = |path: &&String| path.rsplit('/').next().unwrap().contains('.');
        for file in tree.iter().filter(is_file).map(|path| f.path("ws").join(path)) {
            let _ = std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(&file, ""));
        }
        // A grant that leaves the workspace through its link is refused, which has its own test.
        let mut allowed: Vec<_> = allowed.into_iter().filter(|path| !(path.starts_with("link") && link.starts_with(".."))).collect();
        allowed.extend(whole.then(|| ".".to_owned()));
        let markdown: Vec<_> = allowed.iter().zip(markdown).filter(|(_, chosen)| *chosen).map(|(path, _)| path).collect();
        // Random names look like slips for one another, so each is marked as meant.
        let protected: Vec<_> = protected.iter().map(|path| format!("{path}/.")).collect();
        let contract = json!({"execution_root": ".", "allowed_prefixes": allowed, "markdown_only_prefixes": markdown, "protected_paths": protected});
        f.write("contract.json", contract.to_string());

        // Only files are asked about, in directories that exist, so no answer depends on another write.
        let usable = |path: &&String| {
            let file = f.path("ws").join(path);
            is_file(path) && std::fs::create_dir_all(file.parent().unwrap()).is_ok() && !file.is_dir()
        };
        let questions: Vec<&str> = questions.iter().filter(usable).map(String::as_str).chain(["z.py"]).collect();
        let answers = f.json(&[&["explain", "--contract", "../contract.json"], &questions[..]].concat());
        let answers = answers.as_array().unwrap();
        let outcome = |allowed: &Value| if *allowed == true { Works } else { DENIED };
        let mut rows = vec![("echo new >~/twin && cat ~/twin".to_owned(), Works)];
        for (path, answer) in questions.iter().zip(answers) {
            let exists = f.path("ws").join(path).exists();
            let write = format!("echo new >'{path}'");
            if !exists && path.ends_with(".md.bak") && answer["write"] == false {
                // It may be admitted as a scratch file. The last loop shows that it does not remain.
                rows.push((format!("error=$( ({write}) 2>&1) || [[ $error = *'Permission denied' ]]"), Works));
            } else {
                rows.push((write, outcome(&answer["write"])));
            }
            if exists || answer["write"] == true {
                rows.push((format!("cat '{path}'"), outcome(&answer["read"])));
            }
        }
        let rows: Vec<_> = rows.iter().map(|(command, outcome)| (command.as_str(), *outcome)).collect();
        table(&f, &["--contract", "../contract.json"], &rows);
        for (path, answer) in questions.iter().zip(answers) {
            let content = std::fs::read_to_string(f.path("ws").join(path));
            prop_assert_eq!(answer["write"] == true, content.is_ok_and(|content| content == "new\n"), "{} under {}", answer, &contract);
        }
    }
}
