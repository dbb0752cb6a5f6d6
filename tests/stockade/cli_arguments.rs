//! The CLI's own arguments mean what they do bare.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::real_clis::completed;
use crate::support::model::Model;
use crate::support::records::{append, claude};
use crate::support::{Fixture, OutputOf, Who, changes, files_in, text, tools};

const ID: &str = "11111111-1111-4111-8111-111111111111";

fn plan(f: &Fixture, args: &[&str]) -> Value {
    serde_json::from_str(&f.run(&[&["run", "--dry-run", "--json"], args].concat()).ok().stdout)
        .unwrap()
}

fn joined(list: &Value) -> String {
    list.as_array().unwrap().iter().map(text).collect::<Vec<_>>().join(" ")
}

/// Each CLI runs the script that follows its first argument.
fn stand_ins() -> Fixture {
    let f = Fixture::new();
    for name in ["claude", "codex", "gemini"] {
        f.script(&format!("bin/{name}"), "eval \"$2\"");
    }
    f
}

#[test]
fn codex_writes_its_answer_and_claude_reads_a_descriptor() {
    let (f, mut model) = Model::start(Who::Caller);
    let prompt = "RUN: touch ../beside here";
    f.run(&["codex", "exec", "-s", "read-only", "-o", "../answer.txt", prompt]).ok();
    completed(&f, &mut model);
    assert_eq!(f.read("answer.txt"), "done");
    assert!(!f.exists("beside") && !f.exists("ws/here"));

    let stockade = tools::stockade().display();
    f.host(&format!("{stockade} claude -p hi --append-system-prompt-file <(echo through a pipe)"));
    let receipt = completed(&f, &mut model);
    f.program(&["grep", "-rq", "through a pipe", text(&receipt["paths"]["evidence"])])
        .output_of()
        .ok();
}

#[test]
fn only_the_descriptors_that_an_argument_names_stay_open() {
    let f = Fixture::new();
    f.write("outside/in", "from a file\n");
    let run = format!("{} run -q --", tools::stockade().display());
    let inner = "cat $1 ${2#*=} $3; echo out > $4; ls /proc/$$/fd; true";
    let words = "/dev/fd/3 --in=/proc/self/fd/4 <(echo piped) /dev/fd/9";
    let opened = "3< <(echo low) 4<../outside/in 5<../outside/in 9>../outside/out";
    let printed = f.host(&format!("{run} sh -c '{inner}' sh {words} {opened}"));
    assert_eq!(printed, "low\nfrom a file\npiped\n0\n1\n2\n3\n4\n63\n9\n");
    assert_eq!(f.read("outside/out"), "out\n");

    // stockade's own are never passed, and a failure to start is still reported.
    let own = "/dev/fd/3 /dev/fd/4 /dev/fd/5 /dev/fd/6";
    assert_eq!(f.host(&format!("{run} sh -c 'ls /proc/$$/fd; true' {own}")), "0\n1\n2\n");
    f.host("printf '#!/absent\\n' > broken; chmod +x broken");
    let all: String = (3..30).map(|fd| format!(" /dev/fd/{fd} {fd}</dev/null")).collect();
    let broken = f.program(&["bash", "-c", &format!("{run} ./broken{all}")]).output_of();
    broken.exits(127).says("interpreter");
}

#[test]
fn the_directory_flag_chooses_the_workspace() {
    let f = stand_ins();
    let planned = plan(&f, &["codex", "exec", "--cd=../outside", "-oa", "-i", "b,/c"]);
    assert_eq!(text(&planned["workspace"]), f.at("outside"));
    let expected = format!("--cd={} -o={} -i {},/c", f.at("outside"), f.at("ws/a"), f.at("ws/b"));
    assert!(joined(&planned["argv"]).contains(&expected), "{}", planned["argv"]);

    f.write("ws/sub/file", "");
    assert_eq!(
        text(&plan(&f, &["-C", ".", "codex", "exec", "-C", "sub"])["workspace"]),
        f.at("ws")
    );
    f.run(&["-C", ".", "codex", "exec", "-C", "../outside"])
        .refuses("invalid_arguments", "`-C` names");
}

#[test]
fn a_named_file_is_granted_alone_or_the_launch_is_refused() {
    let f = stand_ins();
    for name in ["outside/a", "outside/b", "outside/other", "ws/.env"] {
        f.write(name, format!("{name}\n"));
    }
    let shared =
        tempfile::Builder::new().prefix("answer").tempfile_in("/tmp").unwrap().into_temp_path();
    std::fs::remove_file(&shared).unwrap();
    let answer = shared.to_str().unwrap();
    let script =
        format!("cat ../outside/{{a,b,other}}; echo x | tee {answer} ../outside/a >/dev/null");
    let out = f.run(&["codex", "exec", &script, "-o", answer, "-i", "../outside/a,../outside/b"]);
    out.prints("outside/a\noutside/b");
    assert_eq!(std::fs::read_to_string(&shared).unwrap(), "x\n");
    assert_eq!(changes(&f.receipt()), [format!("created {answer}")]);

    f.sh(&[], "ln -s ../outside/other link; ln -s ../outside/new dangling").ok();
    f.write("contract.json", json!({"execution_root": f.at("ws")}).to_string());
    for (options, args, detail) in [
        (&[][..], ["-i", "link"], "made the link"),
        (&[], ["-o", "link"], "made the link"),
        (&[], ["-o", "dangling"], "made the link"),
        (&[], ["-o", ".envrc"], "protected"),
        (&["--hide", ".env"], ["--output-schema", ".env"], "hidden"),
        (&["--contract", "../contract.json"], ["-i", "../outside/a"], "read_roots"),
        (&["--contract", "../contract.json"], ["-o", "../outside/a"], "only what it lists"),
        (
            &["--enforcement", "landlock", "--network", "open"],
            ["-o", "../outside/a"],
            "single file",
        ),
    ] {
        let command = [options, &["codex", "exec", "true"], &args].concat();
        f.run(&command).refuses("invalid_arguments", detail);
    }
    assert_eq!(files_in(f.path("outside")), ["a", "b", "other"]);
}

#[test]
fn a_chosen_permission_mode_is_never_loosened() {
    const SKIP: &str = "--dangerously-skip-permissions";
    const NEVER: &str = "approval_policy=\"never\"";
    let f = stand_ins();
    let by_settings = r#"{"permissions": {"defaultMode": "plan"}}"#;
    for (args, addition, is_added) in [
        (&["claude", "-p"][..], SKIP, true),
        (&["claude", "-p", "--permission-mode", "bypassPermissions"], SKIP, true),
        (&["claude", "-p", "--permission-mode=default"], SKIP, false),
        (&["claude", "-p", "--permission-mode=of-a-later-version"], SKIP, false),
        (&["claude", "-p", "--permission-prompt-tool", "stdio"], SKIP, false),
        (&["claude", "-p", "--settings", by_settings], SKIP, false),
        (&["codex", "exec", "-s", "read-only"], NEVER, true),
        (&["codex", "-a", "on-request"], NEVER, false),
        (&["codex", "exec", "-c", "approval_policy='untrusted'"], NEVER, false),
        (&["gemini", "--approval-mode", "plan"], "--yolo", false),
    ] {
        let argv = joined(&plan(&f, &[&["--unattended"], args].concat())["argv"]);
        assert_eq!(argv.contains(addition), is_added, "{argv}");
    }

    let offline = ["codex", "exec", "-c", "sandbox_workspace_write.network_access=false"];
    for (from_policy, args, is_kept) in [
        (&[SKIP][..], &["claude", "-p", "--permission-mode", "default"][..], false),
        (&["--permission-mode", "acceptEdits"], &["claude", "--permission-mode", "plan"], false),
        (&["--permission-mode", "plan"], &["claude", "--permission-mode", "acceptEdits"], true),
        (&["--yolo"], &["codex", "exec", "-s", "read-only"], false),
        (&["--yolo"], &offline, false),
        (&["-c", "sandbox_workspace_write.network_access=true"], &offline, false),
        (&["--model", "m"], &offline, true),
    ] {
        f.write(
            "policy.toml",
            format!("extends = 'workspace'\nargs.{} = {from_policy:?}", args[0]),
        );
        let planned = plan(&f, &[&["--policy", "../policy.toml"], args].concat());
        assert_eq!(joined(&planned["argv"]).contains(&from_policy.join(" ")), is_kept, "{args:?}");
        assert_eq!(joined(&planned["warnings"]).contains("is left out"), !is_kept, "{args:?}");
    }
}

#[test]
fn a_network_limit_in_the_arguments_holds_beside_stockades() {
    let f = stand_ins();
    let allowing = |hosts: &[&str]| {
        json!({"sandbox": {"enabled": true, "network": {"allowedDomains": hosts}}}).to_string()
    };
    let (two, none) = (allowing(&["a.test", "*.b.test"]), allowing(&[]));
    let (two, none) = (["claude", "-p", "--settings", &two], ["claude", "-p", "--settings", &none]);
    let off = "sandbox_workspace_write.network_access=false";
    for (options, args, expected) in [
        (&["--network", "open"][..], &two[..], "allowlist a.test *.b.test"),
        (&["--allow-host", "x.b.test", "--allow-host", "c.test"], &two, "allowlist x.b.test"),
        (&["--network", "none"], &two, "none "),
        (&["--policy", "ci"], &two, "allowlist "),
        (&["--unattended"], &none, "none "),
        (&["--allow-host", "c.test"], &["codex", "exec", "-c", off], "none "),
        (&["--unattended"], &["codex", "exec", "-s", "read-only", "-c", off], "none "),
    ] {
        let planned = plan(&f, &[options, args].concat());
        let network = format!("{} {}", text(&planned["network"]), joined(&planned["allow_hosts"]));
        assert_eq!(network, expected, "{options:?} {args:?}");
    }
}

#[test]
fn a_chosen_session_id_is_checked_like_a_minted_one() {
    let f = Fixture::new();
    let answer = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(&f, &format!("T=$P/{}.jsonl\n{answer}", ID.replace('1', "2")));
    f.run(&["--strict", "claude", "-p", "--session-id", ID]).exits(123);

    claude::stand_in(&f, &answer);
    f.run(&["--strict", "claude", "-p", "--session-id", ID]).ok();
    assert_eq!(f.receipt()["native_session_ids"], json!([ID]));
    f.run(&["claude", "-p", "--session-id", ID]).refuses("invalid_arguments", "already in use");
}

#[test]
fn a_fork_does_not_wait_for_its_parent() {
    let f = Fixture::new();
    let answer = append("$T", &[claude::answer("a", 1, 2)]);
    claude::stand_in(&f, &format!("{answer}echo $STOCKADE_SESSION; read -r || true"));
    let mut parent = f.start(&["claude", "-p", "--session-id", ID]);
    let session = parent.line();
    let fork = f.run(&["claude", "-p", "--resume", ID, "--fork-session"]).ok();
    assert_ne!(fork.stdout.trim(), session);
    parent.close_stdin();
    f.run(&["claude", "-p", "--resume", ID]).ok().prints(&session);
    parent.finish().ok();
}

#[test]
fn sigterm_is_an_interruption_only_within_a_turn() {
    let f = Fixture::new();
    let (prompt, answer) = (claude::prompt("hello"), claude::answer("a", 1, 2));
    for (resumes, records, signal, ending) in [
        (false, vec![prompt.clone(), answer.clone()], Signal::SIGTERM, "completed"),
        (true, vec![], Signal::SIGTERM, "interrupted"),
        (false, vec![prompt.clone(), claude::api_error(400)], Signal::SIGTERM, "provider_error"),
        (false, vec![prompt.clone()], Signal::SIGTERM, "interrupted"),
        (false, vec![prompt, answer], Signal::SIGHUP, "interrupted"),
    ] {
        claude::stand_in(&f, &format!("{}echo ready; read -r", append("$T", &records)));
        let mut run = f.start(&["claude", "-p", if resumes { "--continue" } else { "hello" }]);
        run.line();
        run.signal(signal);
        run.finish().exits(128 + signal as i32);
        assert_eq!(f.receipt()["ending"]["kind"], ending, "{records:?}");
    }
}
