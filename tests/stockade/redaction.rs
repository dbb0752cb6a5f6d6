//! Secrets that reach a transcript stay out of whatever is shown or exported.

use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, CODEX};
use crate::support::model::Model;
use crate::support::records::{append, claude, lines};
use crate::support::{Fixture, Who, eventually, files_in, text};

/// Nothing in its shape says that it is a secret.
const PLAIN: &str = "plum-orchard-at-dusk";
const OTHER: &str = "pear-meadow-at-noon";

fn token() -> String {
    format!("ghp_{}", "q7Zk2Xw9Lm4P".repeat(3))
}

pub fn says(words: &str) -> Value {
    claude::block(words, "m", 1, 2, json!({"type": "text", "text": words}))
}

/// Everything that stockade shows or exports of the latest run, by the command that gave it.
pub fn outputs(f: &Fixture, more: &[&str]) -> Vec<(String, String)> {
    let commands = "show,logs,logs --full,logs --json,export --format atif,export --format otlp,\
                    export --format html,export --format markdown";
    let run = |command: &str| f.run(&[&command.split(' ').collect::<Vec<_>>(), more].concat()).ok();
    let mut outputs: Vec<_> =
        commands.split(',').map(|it| (it.to_owned(), run(it).stdout)).collect();
    run("export --format bundle -o ../bundle");
    f.run(&["verify", "../bundle"]).ok();
    let unpacked = zstd::decode_all(&f.read_bytes("bundle")[..]).unwrap();
    outputs.push(("bundle".into(), String::from_utf8_lossy(&unpacked).into()));
    outputs
}

#[track_caller]
pub fn assert_absent(outputs: &[(String, String)], secrets: &[&str]) {
    for (command, output) in outputs {
        let found = secrets.iter().find_map(|secret| output.lines().find(|it| it.contains(secret)));
        assert_eq!(found, None, "in the output of {command}");
    }
}

#[test]
fn planted_keys_stay_out_of_summaries_and_exports() {
    let (mut f, token) = (Fixture::new(), token());
    f.set("UNLISTED_TOKEN", PLAIN);
    let mut failure = claude::api_error(400);
    failure["message"]["content"][0]["text"] = format!("{PLAIN} {token}").into();
    let transcript =
        lines(&[claude::prompt("first"), says(&format!("{token} and {PLAIN}")), failure]);
    let middle = transcript.find(&token).unwrap() + 15;
    f.write("ws/head", &transcript[..middle]);
    f.write("ws/tail", &transcript[middle..]);
    let (edge, key) = (|word| format!("-----{word} PRIVATE KEY-----"), "Hd5Jf0Gs".repeat(8));
    f.write("ws/notes", format!("{PLAIN}\n{token}\n{}\n{key}\n{}\n", edge("BEGIN"), edge("END")));
    let body = format!(
        "env >~/seen; cat head >>$T; read -r; cat tail >>$T; cp notes copy; touch {PLAIN}; echo 2>/dev/null >../outside/{token}; true"
    );
    claude::stand_in(&f, &body);
    let mut run = f.start(&["claude", "-p"]);
    eventually("the first append is captured", || f.run(&["logs"]).stdout.contains("first"));
    run.send("\n");
    let summary = run.finish().ok().says("provider_error (HTTP 400: [redacted] [redacted])").stderr;

    let paths = f.receipt()["paths"].take();
    let environment = f.read(&format!("{}/seen", text(&paths["home"])));
    assert!(environment.contains("HOME=") && !environment.contains(PLAIN));
    assert!(f.run(&["show"]).ok().stdout.contains("outside/[redacted]"));
    let mut shown = outputs(&f, &[]);
    assert!(shown.iter().all(|(_, output)| output.contains("redacted")));
    assert!(shown[0].1.contains(&format!("{} (unredacted)", text(&paths["evidence"]))));
    shown.push(("run".into(), summary));
    assert_absent(&shown, &[PLAIN, &key, &token[4..15], &token[15..], "\"fingerprints\""]);
    for (command, output) in outputs(&f, &["--unredacted"]) {
        assert!(output.contains("orchard") && output.contains(&token[4..]), "{command}");
    }
    let raw = format!(
        "cd {}; grep -rl {token} . | wc -l; find . -type f ! -perm 600",
        text(&paths["evidence"])
    );
    assert_eq!(f.host(&raw), "1\n");
}

#[test]
fn what_the_real_clis_print_is_redacted() {
    let (mut f, _model) = Model::start(Who::Caller);
    let quoted = "dusk\"orchard\\plum é";
    f.set("DB_PASSWORD", quoted);
    // The events' limit falls within one of the copies.
    f.write(
        "ws/notes",
        format!("{quoted} dummy-anthropic-key-0123456789 {}\n", token()).repeat(40),
    );
    for cli in [CLAUDE, CODEX] {
        cli.ask(&f, &["RUN: cat notes"]).ok();
        assert!(f.run(&["logs", "--unredacted"]).stdout.contains("orchard"));
        let shown = outputs(&f, &[]);
        assert_absent(&shown, &["orchard", "dummy-anthropic", "Xw9Lm4P"]);
        let events = shown[3].1.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let inputs = events.filter_map(|event| event["usage"]["input"].as_u64());
        assert_eq!(f.receipt()["usage"]["input"], inputs.sum::<u64>());
    }
}

#[test]
fn fingerprints_are_private_and_only_there_when_needed() {
    let mut f = Fixture::new();
    let stored = |f: &Fixture| {
        files_in(f.path("state")).into_iter().find(|it| it.ends_with("/secrets.json"))
    };
    f.set("GOOGLE_APPLICATION_CREDENTIALS", f.at("outside"));
    f.set("MAX_THINKING_TOKENS", "1000000000");
    f.sh(&[], "true").ok();
    assert_eq!(stored(&f), None);
    f.set("PGPASSWORD", PLAIN);
    f.sh(&["--env", "PGPASSWORD"], "true").ok();
    let file = stored(&f).unwrap();
    assert_eq!(f.host(&format!("cd ../state; stat -c %a {file}")), "600\n");
    f.assert_no_file_holds("state", PLAIN);
}

#[test]
fn a_login_and_an_earlier_runs_secrets_are_known_to_resumes_and_forks() {
    let mut f = Fixture::new();
    let login =
        json!({"claudeAiOauth": {"accessToken": "first-of-two-tokens", "refreshToken": OTHER}});
    f.write("home/.claude/.credentials.json", login.to_string());
    f.set("SERVICE_SECRET", PLAIN);
    claude::stand_in(&f, &append("$T", &[says("nothing")]));
    f.run(&["claude", "-p"]).ok();
    let parent = text(&f.receipt()["session"]).to_owned();
    let fork = text(&f.json(&["fork"])["session"]).to_owned();
    f.set("SERVICE_SECRET", "");
    f.host("rm ~/.claude/.credentials.json");
    claude::stand_in(&f, &append("$T", &[says(&format!("{PLAIN} {OTHER}"))]));
    for session in [&fork, &parent] {
        f.run(&["resume", session, "--", "-p"]).ok();
        assert!(f.run(&["logs", session]).stdout.contains("[redacted] [redacted]"));
    }
    f.run(&["rm", &parent]).ok();
    assert!(f.run(&["logs", &fork]).stdout.contains("[redacted] [redacted]"));
}

#[test]
fn a_models_name_is_redacted_in_the_totals() {
    let f = Fixture::new();
    let answer = claude::block("a", &token(), 1, 2, json!({"type": "text", "text": "x"}));
    claude::stand_in(&f, &append("$T", &[answer]));
    f.run(&["claude", "-p"]).ok().says("used        [redacted]");
    assert_eq!(f.json(&["list", "--usage"])["rows"][0]["model"], "[redacted]");
}

#[test]
fn a_value_of_several_lines_is_found_line_by_line() {
    let f = Fixture::new();
    let value = "DEPLOY_SECRET=Zq81dummyLineOne77\nKp42dummyLineTwo99";
    f.sh(&["--env", value], r#"echo "$DEPLOY_SECRET" >file"#).ok();
    assert!(f.run(&["diff", "--unredacted"]).ok().stdout.contains("+Kp42dummyLineTwo99"));
    assert!(f.run(&["diff"]).ok().stdout.ends_with("+[redacted]\n+[redacted]\n"));
}

#[test]
fn a_secret_in_a_name_that_is_not_utf_8_is_redacted_in_a_diff() {
    let f = Fixture::new();
    f.sh(&[], &format!("touch {}$'\\xff' plain$'\\xff'", token())).ok();
    let files = f.json(&["diff"])["files"].take();
    assert!(!text(&files[0]["path"]).contains(&token()), "{files:#}");
    assert!(files[1]["path"]["bytes"].is_array(), "{files:#}");
    let undone = f.run(&["undo"]).ok().stdout;
    assert!(undone.contains("plain") && !undone.contains(&token()), "{undone}");
}

#[test]
fn secrets_go_as_real_tools_print_them() {
    let mut f = Fixture::new();
    let (token, random, known) = (token(), "Hd5Jf0Gs".repeat(3), "plum/orchard at+dusk");
    f.set("UNLISTED_TOKEN", known);
    f.write("ws/settings", format!("API_KEY_PROD={random}\nREMOTE={token}\n"));
    f.host(
        r#"key() {
               echo "-----BEGIN PRIVATE KEY-----"
               seq 4 | while read -r n; do echo $1 $n | sha256sum | cut -c-64; done |
                   perl -ne 'chomp; print pack "H*", $_' | head -c 121 | base64 -w $1
               echo "-----END PRIVATE KEY-----"
           }
           key 64 >key.pem; key 70 >key"#,
    );
    let printed = f.host(&format!(
        r#"grep --color=always -e API_KEY -e gh settings
           jq -Cn '{{password: "correct horse battery", token: "{random}"}}'
           jq -rn '"https://host/?q=" + (env.UNLISTED_TOKEN | @uri)'
           grep -Hn -v PRIVATE key.pem; echo; tail -n +3 key
           git init -q; git remote add a https://{random}@host/r; git remote add b https://me:sword/fish@host/r
           git remote -v; echo curl -u me:swordfish https://host"#
    ));
    claude::stand_in(
        &f,
        &append("$T", &[claude::block("a", "m", 1, 2, json!({"type": "text", "text": printed}))]),
    );
    f.run(&["claude", "-p"]).ok();
    let keys = f.host("grep -hv PRIVATE key.pem; sed -n '3,$p' key | grep -v PRIVATE");
    let mut secrets = vec![&token[4..], &random, "horse", "orchard", "sword/", "fish"];
    // A line's first character may be a `+`, which is taken for a diff's.
    secrets.extend(keys.lines().map(|line| &line[1..]));
    let stored = f.run(&["logs", "--full", "--unredacted"]).ok().stdout;
    assert!(secrets.iter().all(|secret| stored.contains(secret)), "{stored}");
    assert_absent(&outputs(&f, &[]), &secrets);
}
