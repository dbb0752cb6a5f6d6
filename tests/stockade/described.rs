//! What is generated from the types and the argument definitions, and the release workflow.

use std::fs;

use crate::support::{Fixture, files_in};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

fn source(name: &str) -> String {
    fs::read_to_string(format!("{PROJECT}/{name}")).unwrap()
}

/// Its stockade has no variable at all.
fn homeless() -> Fixture {
    let mut f = Fixture::new();
    f.through = vec!["env".into(), "-i".into()];
    f
}

/// The commands that `--help` lists after these words.
fn commands(f: &Fixture, words: &[&str]) -> Vec<String> {
    let help = f.run(&[words, &["--help"]].concat()).ok().stdout;
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").map(Into::into).collect()
}

#[test]
fn the_kept_schemas_are_what_the_types_generate() {
    let f = homeless();
    for name in
        ["receipt", "event", "policy", "config", "contract", "harness", "tool", "credential"]
    {
        let file = format!("schemas/{name}.schema.json");
        assert!(
            f.run(&["schema", name]).ok().stdout == source(&file),
            "{file} is out of date. Regenerate it with: cargo run -q -- schema {name} >{file}"
        );
    }
    f.run(&["schema", "other"]).refuses("invalid_arguments", "receipt");
}

#[test]
fn bash_completes_commands_options_and_values() {
    let f = homeless();
    f.write("completions", f.run(&["completions", "bash"]).ok().stdout);
    let offered = |line: &str| -> Vec<String> {
        let script = format!(
            r#". ../completions; COMP_WORDS=(stockade {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            set +e; $(complete -p stockade | sed 's/.*-F \([^ ]*\).*/\1/') stockade "${{COMP_WORDS[@]: -1}}" "${{COMP_WORDS[@]: -2:1}}"
            echo "${{COMPREPLY[@]}}""#
        );
        f.host(&script).split_whitespace().map(Into::into).collect()
    };
    let mut first = offered("''");
    first.retain(|word| !word.starts_with('-') && word != "help");
    assert_eq!(first, commands(&f, &[]));
    assert_eq!(offered("harness ch"), ["check"]);
    assert_eq!(offered("run --write-m"), ["--write-markdown"]);
    assert_eq!(offered("--unatt"), ["--unattended"]);
    assert_eq!(offered("resume --enforcement ''"), ["full", "landlock", "none"]);
    assert_eq!(offered("schema re"), ["receipt"]);
}

#[test]
fn no_shell_is_offered_a_hidden_command() {
    let f = homeless();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = f.run(&["completions", shell]).ok().stdout;
        assert!(script.contains("write-markdown") && !script.contains("scripted-model"), "{shell}");
    }
    f.run(&["completions", "csh"]).refuses("invalid_arguments", "bash");
}

#[test]
fn every_command_that_help_lists_has_a_page() {
    let f = homeless();
    f.run(&["man", "--dir", "new/man1"]).ok().prints("");
    let mut expected = vec!["stockade.1".to_owned()];
    for name in commands(&f, &[]) {
        expected.extend(commands(&f, &[&name]).iter().map(|it| format!("stockade-{name}-{it}.1")));
        expected.push(format!("stockade-{name}.1"));
    }
    expected.sort();
    assert_eq!(files_in(f.path("ws/new/man1")), expected);
    assert_eq!(f.run(&["man"]).ok().stdout, f.read("ws/new/man1/stockade.1"));

    let render = |name| f.host(&format!("groff -man -ww -Tascii -P-cbou new/man1/{name}.1 2>&1"));
    let (main, run) = (render("stockade"), render("stockade-run"));
    assert!(main.contains("stockade-run(1)") && main.contains("harness's"), "{main}");
    assert!(!main.contains("stockade-job") && !main.contains("troff:"), "{main}");
    assert!(run.contains("--write-markdown") && !run.contains("troff:"), "{run}");
    f.run(&["man", "--dir", "new/man1/stockade.1"]).refuses("store_failure", "stockade.1");
}

#[test]
fn the_release_workflow_passes_actionlint() {
    let f = Fixture::new();
    let lint = |workflow: &str| {
        f.write("ws/release.yml", workflow);
        f.actionlint(&["release.yml"])
    };
    let workflow = source(".github/workflows/release.yml");
    lint(&workflow).ok();
    let complaints = lint(&workflow.replace("matrix.runner", "matrix.runer")).exits(1).stdout;
    assert!(complaints.contains("\"runer\""), "{complaints}");
}

#[test]
fn each_commands_help_opens_as_the_list_describes_it() {
    let f = Fixture::new();
    let list = f.run(&["--help"]).ok().stdout;
    let commands = list.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands =
        commands.map_while(|line| line.trim().split_once(' ')).filter(|it| it.0 != "help");
    let opens = |(name, about): (&str, &str)| {
        assert!(f.run(&[name, "--help"]).ok().stdout.starts_with(about.trim()), "{name}");
    };
    assert!(commands.map(opens).count() > 20);
}
