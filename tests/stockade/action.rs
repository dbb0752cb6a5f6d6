//! The GitHub action, run as a runner would, and the workflows that use it, linted.

use std::collections::BTreeMap;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::model::{Model, script};
use crate::support::records::with;
use crate::support::{Fixture, Out, OutputOf, Running, Who, files_in, text, tools};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

pub fn source(name: &str) -> String {
    std::fs::read_to_string(format!("{PROJECT}/{name}")).unwrap()
}

pub fn yaml(name: &str) -> Value {
    serde_saphyr::from_str(&source(name)).unwrap()
}

/// Gives the fixture what a runner provides.
pub fn as_runner(f: &mut Fixture) {
    f.link("bin/stockade", &tools::stockade().display().to_string());
    for name in ["action.yml", "scripts/action"] {
        f.write(&format!("action/{name}"), source(name));
    }
    f.set("GITHUB_ACTION_PATH", f.at("action"));
    f.set("RUNNER_TEMP", f.at("temp"));
    for name in ["OUTPUT", "ENV", "PATH", "STEP_SUMMARY"] {
        f.write(&format!("temp/commands/{name}"), "");
        f.set(&format!("GITHUB_{name}"), f.at(&format!("temp/commands/{name}")));
    }
}

pub fn runner() -> (Fixture, Model) {
    let (mut f, model) = Model::start(Who::Caller);
    as_runner(&mut f);
    (f, model)
}

pub fn shell(f: &Fixture, lines: &Value) -> Command {
    f.program(&["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", text(lines)])
}

/// The action's step, with these inputs and the defaults of the others.
fn step(f: &Fixture, inputs: Value) -> Command {
    ["OUTPUT", "STEP_SUMMARY"].iter().for_each(|it| f.write(&format!("temp/commands/{it}"), ""));
    let action = yaml("action.yml");
    let mut command = shell(f, &action["runs"]["steps"][0]["run"]);
    for (name, value) in action["runs"]["steps"][0]["env"].as_object().unwrap() {
        let input = text(value).strip_prefix("${{ inputs.").unwrap().strip_suffix(" }}").unwrap();
        command.env(name, text(inputs.get(input).unwrap_or(&action["inputs"][input]["default"])));
    }
    command
}

/// Checks what holds on every ending, and returns the outputs.
#[track_caller]
fn ended(f: &Fixture, out: &Out) -> BTreeMap<String, String> {
    let token = out.stdout.lines().next().unwrap().strip_prefix("::stop-commands::").unwrap();
    assert!(out.stdout.ends_with(&format!("\n::{token}::\n")), "{out:?}");
    assert_eq!((out.stdout.matches(token).count(), &*out.stderr), (2, ""), "{out:?}");
    let (mut outputs, declared) = (BTreeMap::new(), &yaml("action.yml")["outputs"]);
    for line in f.read("temp/commands/OUTPUT").lines() {
        let (name, value) = line.split_once('=').unwrap();
        assert_eq!(declared[name]["value"], format!("${{{{ steps.run.outputs.{name} }}}}"));
        assert_eq!(outputs.insert(name.to_owned(), value.to_owned()), None);
    }
    assert_eq!(outputs["exit-code"], out.code.to_string(), "{out:?}");
    let summary = f.read(&format!("{}/summary.md", outputs["results"]));
    assert!(summary.len() > 20 && f.read("temp/commands/STEP_SUMMARY").trim() == summary.trim());
    assert_eq!(outputs.contains_key("bundle"), outputs.contains_key("session"), "{out:?}");
    outputs.get("bundle").inspect(|bundle| drop(f.run(&["verify", bundle]).ok()));
    outputs
}

#[track_caller]
pub fn act(f: &Fixture, inputs: Value, code: i32) -> (String, BTreeMap<String, String>) {
    let out = step(f, inputs).output_of().exits(code);
    let outputs = ended(f, &out);
    (out.stdout, outputs)
}

#[test]
fn the_workflows_pass_actionlint_against_the_real_action() {
    let f = Fixture::new();
    f.host("git init -q");
    f.write("ws/action.yml", source("action.yml"));
    let local = |name| source(&format!("examples/ci/{name}")).replace("OWNER/stockade@REF", "./");
    for name in ["github.yml", "github-sharded.yml", "github-pull-request.yml"] {
        f.write(&format!("ws/.github/workflows/{name}"), local(name));
    }
    f.actionlint(&[]).ok();
    let misspelt = local("github.yml").replace("prompt:", "promt:").replace(".results", ".reslts");
    f.write("ws/.github/workflows/github.yml", misspelt);
    let complaints = f.actionlint(&[]).exits(1).stdout;
    assert!(complaints.contains("\"promt\"") && complaints.contains("\"reslts\""), "{complaints}");

    let sharded = yaml("examples/ci/github-sharded.yml")["jobs"].take();
    let plain = yaml("examples/ci/github.yml")["jobs"]["agent"].take();
    let second = yaml("examples/ci/github-pull-request.yml")["jobs"]["pull-request"].take();
    for job in [&yaml("action.yml")["runs"], &plain, &second, &sharded["shard"], &sharded["total"]]
    {
        assert!(
            job["steps"]
                .as_array()
                .unwrap()
                .iter()
                .all(|it| !it["run"].to_string().contains("${{"))
        );
    }
}

#[test]
fn a_run_sets_every_output_from_its_receipt() {
    let (f, mut model) = runner();
    let prompt = "Two lines.\nRUN: echo in > inside; echo out > ../outside/file";
    let options = "--label 'team=a b'\n--timeout 5m";
    let (log, outputs) = act(&f, json!({"prompt": prompt, "options": options}), 0);
    let receipt: Value = serde_json::from_str(&f.read(&outputs["receipt"])).unwrap();
    model.agrees_with(&receipt);
    assert_eq!([&receipt["policy"], &receipt["labels"]["team"]], ["ci", "a b"]);
    let counts = ["input", "cache_read", "cache_write", "output"].map(|it| &receipt["usage"][it]);
    let tokens: u64 = counts.iter().map(|count| count.as_u64().unwrap()).sum();
    assert_eq!(
        ["session", "ending", "tokens", "accuracy", "changes", "refusals"].map(|it| &outputs[it]),
        [text(&receipt["session"]), "completed", &tokens.to_string(), "exact", "1", "1"]
    );
    assert_eq!(outputs["cost-usd"].parse().ok(), receipt["cost_usd"].as_f64());
    assert_eq!(files_in(&outputs["results"]).len(), 4);
    assert_eq!(f.read(&outputs["result"]), "done");
    assert!(f.read(&outputs["patch"]).ends_with("+++ b/inside\n@@ -0,0 +1 @@\n+in\n"));
    assert!(log.contains("\ndone\n") && f.read("temp/commands/STEP_SUMMARY").contains("inside"));
}

#[test]
fn a_failure_a_timeout_and_a_cancellation_leave_a_bundle() {
    let (f, _model) = runner();
    let (_, failed) = act(&f, json!({"prompt": script(json!([{"http_error": 400}]))}), 1);
    assert_eq!(failed["ending"], "provider_error");
    assert_eq!([failed.get("result"), failed.get("patch")], [None, None]);
    let (_, late) =
        act(&f, json!({"command": "tail -f /dev/null", "options": "--timeout 0.1s"}), 124);
    assert_eq!((&*late["ending"], late.get("tokens")), ("timeout", None));

    let mut running =
        Running::of(step(&f, json!({"command": "sh -c 'echo up; tail -f /dev/null'"})));
    let first = running.line();
    assert_eq!(running.line(), "up");
    running.signal(Signal::SIGINT);
    let mut out = running.finish().exits(143);
    out.stdout.insert_str(0, &format!("{first}\n"));
    assert_eq!(ended(&f, &out)["ending"], "interrupted");
}

#[test]
fn a_refused_launch_is_reported() {
    let (f, _model) = runner();
    for (inputs, code, error) in [
        (json!({"policy": "absent"}), 125, "invalid_policy"),
        (json!({"options": "--no-such-option"}), 125, "invalid_arguments"),
        (json!({"options": "--label 'open"}), 125, "invalid_arguments"),
        (json!({"secrets": "NOT_SET"}), 125, "invalid_arguments"),
        (json!({"patch": "no"}), 125, "invalid_arguments"),
        (json!({"command": ""}), 125, "invalid_arguments"),
        (json!({"command": "no-such-agent"}), 127, "command_not_found"),
        (json!({"options": "--receipt elsewhere", "command": "true"}), 125, "store_failure"),
    ] {
        let (log, outputs) = act(&f, inputs, code);
        assert_eq!((&*outputs["error"], outputs.get("ending")), (error, None), "{log}");
        assert!(f.read("temp/commands/STEP_SUMMARY").contains(error));
    }
}

#[test]
fn no_secret_is_in_what_the_action_leaves() {
    let (mut f, model) = runner();
    let (dsn, pin, key) = ("https://plumorchard@errors.example.test/7", "73914", "pear-at-noon-7");
    f.set("SENTRY_DSN", dsn);
    f.set("DOOR", pin);
    f.set("EMPTY", "");
    let servers = json!({"mcpServers": {"a": {"type": "http", "url": format!("{}/mcp?key={key}", model.url)}}});
    let inputs = |shell: &str| {
        json!({
            "command": format!("claude --mcp-config '{servers}' -p"),
            "options": "--env SENTRY_DSN --env DOOR --env CI=1",
            "secrets": "EMPTY,\r\n DOOR\n",
            "prompt": script(json!([{"shell": shell}, {"text": format!("1 {dsn} {pin}")}])),
        })
    };
    let is_clean = |outputs: &BTreeMap<String, String>| {
        let unpacked = zstd::decode_all(&f.read_bytes(&outputs["bundle"])[..]).unwrap();
        f.write("temp/unpacked", unpacked);
        // The action's input, which holds the scripted answer.
        f.host("rm ../temp/stockade.*/{prompt,words}");
        for secret in ["plumorchard", &format!(" {pin}"), key] {
            f.assert_no_file_holds("temp", secret);
        }
    };
    let (_, outputs) = act(&f, inputs("echo $SENTRY_DSN $DOOR; echo $CI >flag"), 0);
    assert_eq!(f.read(&outputs["result"]), "1 [redacted] [redacted]");
    assert!(f.read(&outputs["patch"]).ends_with("+1\n"));
    is_clean(&outputs);

    let writes = inputs(r"printf '\0%s' $SENTRY_DSN >blob");
    let (log, outputs) = act(&f, writes.clone(), 125);
    assert!(log.contains("holds a secret, in blob (the value of SENTRY_DSN)"), "{log}");
    assert_eq!([&outputs["error"], &outputs["ending"]], ["patch_withheld", "completed"]);
    assert!(!outputs.contains_key("patch") && files_in(&outputs["results"]).len() == 3);
    assert!(f.read("temp/commands/STEP_SUMMARY").contains("patch_withheld"));
    is_clean(&outputs);

    f.host("rm blob");
    assert!(!act(&f, with(writes, json!({"patch": "false"})), 0).1.contains_key("patch"));
}

#[test]
fn inputs_stay_text() {
    let (f, _model) = runner();
    let odd = "$(touch ../outside/a);`touch ../outside/b` * $HOME";
    let (log, _) = act(
        &f,
        json!({"command": format!("echo {odd}"), "options": format!("--label \"k={odd}\"")}),
        0,
    );
    assert!(log.contains(odd) && f.receipt()["labels"]["k"] == odd, "{log}");
    let lines = format!("{odd}\nending=completed\n::error::x");
    assert_eq!(act(&f, json!({"policy": lines}), 125).1["error"], "invalid_policy");
    assert_eq!(act(&f, json!({"working-directory": lines}), 125).1["error"], "invalid_arguments");
    let prompt = format!("--version {lines} \"'");
    act(&f, json!({"prompt": prompt}), 0);
    assert!(f.run(&["logs", "--json"]).stdout.contains(&json!(prompt).to_string()));
    assert!(files_in(f.path("outside")).is_empty());
}

#[test]
fn the_agent_cannot_speak_to_the_runner() {
    let (f, _model) = runner();
    let words = "x\n::set-output name=a::b\nending=forged\n##[error]y\n<img src=x>";
    let tries = format!(
        "cd {}; for file in temp/commands/{{OUTPUT,ENV,PATH,STEP_SUMMARY,next}} action/scripts/action; do \
         echo a=b >>$file; done; printf '#!/bin/sh\\ntouch {}' >bin/jq; chmod +x bin/jq; env >ws/seen",
        f.at(""),
        f.at("outside/ran")
    );
    let prompt = script(json!([{"shell": tries}, {"text": words, "model": words}]));
    let options = ["temp", "action", "bin"].map(|dir| format!("-w {}", f.at(dir))).join(" ");
    let (log, outputs) = act(&f, json!({"prompt": prompt, "options": options}), 0);
    assert!(log.contains(words), "{log}");
    assert_eq!([&outputs["ending"], &outputs["refusals"]], ["completed", "6"]);
    assert_eq!(f.read("temp/commands/ENV") + &f.read("temp/commands/PATH"), "");
    assert!(f.exists("bin/jq") && !f.exists("outside/ran") && !f.exists("temp/commands/next"));
    let token = log.lines().next().unwrap().rsplit(':').next().unwrap();
    assert!(!f.read("ws/seen").contains(token) && !f.read("ws/seen").contains("GITHUB_"));
}

/// A real build takes minutes, so a stand-in for Cargo installs the binary under test.
#[test]
fn without_stockade_the_action_builds_its_own_checkout() {
    let mut f = Fixture::new();
    as_runner(&mut f);
    f.host("mv ../bin/stockade ../built");
    let programs = "bash cat cp jq mkdir mktemp od printf realpath tr true xargs";
    f.limit_path(&programs.split(' ').collect::<Vec<_>>());
    let (log, outputs) = act(&f, json!({"command": "true"}), 125);
    assert!(
        outputs["error"] == "launch_failed" && log.contains("cargo: command not found"),
        "{log}"
    );
    let install = r#"[ "$PWD $1 $3 $4 $5" = "$GITHUB_ACTION_PATH install --path . --root" ] && mkdir "$6/bin" && cp -P ../built "$6/bin/stockade""#;
    f.script("bin/cargo", install);
    act(&f, json!({"command": "true"}), 0);
    assert!(f.exists(&format!("{}/stockade", f.read("temp/commands/PATH").trim())));
}
