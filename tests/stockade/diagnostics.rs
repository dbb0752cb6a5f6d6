//! The diagnostic log: what it says, what it never says, and where it goes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, completed};
use crate::support::model::{Model, script};
use crate::support::peer::{Identity, KEY, Peer, events, provider, reply};
use crate::support::records::lines;
use crate::support::{Fixture, Who, text};

const STARTED: &str = "stockade started";

fn log_to_file(f: &mut Fixture, filter: &str) {
    f.set("STOCKADE_LOG", filter);
    f.set("STOCKADE_LOG_FILE", f.at("log"));
}

/// Asserts that one line of the log has all of `parts`.
#[track_caller]
fn has_line(log: &str, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(log.lines().any(has_all), "no line with {parts:?} in:\n{log}");
}

/// Asserts that each line is a whole one from stockade itself, and returns how many processes wrote.
#[track_caller]
fn writers(log: &str) -> usize {
    let mut pids = BTreeSet::new();
    for line in log.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        assert!(words[0].parse::<jiff::Timestamp>().is_ok(), "{line}");
        assert!(words[2].parse::<tracing::Level>().is_ok(), "{line}");
        assert!(words[3..].iter().any(|word| word.starts_with("stockade::")), "{line}");
        pids.insert(words[1].trim_matches(['[', ']']).parse::<u32>().unwrap());
    }
    pids.len()
}

#[test]
fn a_real_run_at_trace_is_explained_and_shows_no_secret() {
    // The secrets have no token's shape and no telling name, so redaction cannot cover for a leak.
    let (mut f, mut model) = Model::start(Who::Caller);
    let (identity, url) = (Identity::of("api.anthropic.com", true), model.url.clone());
    let front = Peer::tls(&identity, move |request, out| request.relay(&url, out));
    let proxy = Peer::proxy("api.anthropic.com:443", &front);
    f.write("ca.pem", identity.trust);
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    f.set("ANTHROPIC_BASE_URL", "");
    f.set("ANTHROPIC_API_KEY", "plantedkeyofmodel");
    f.set("HTTPS_PROXY", format!("http://planteduser:plantedproxy@{}", proxy.address));
    f.set("PASSED", "plantedpassed");
    log_to_file(&mut f, "trace");
    let shell = "echo $GIVEN $PASSED $ANTHROPIC_API_KEY $STOCKADE_TOKEN | tee seen
        curl -s http://planteduser:plantedurl@blocked.test/plantedpath?plantedquery";
    let prompt = script(json!([{"shell": shell, "text": "plantedprompt"}]));
    let options = ["--policy", "ci", "--env", "GIVEN=plantedgiven", "--env", "PASSED"];
    CLAUDE.ask_with(&f, &options, &["--append-system-prompt", "plantedargument", &prompt]).ok();
    let log = f.read("log");
    completed(&f, &mut model);

    // Each secret did pass through stockade.
    let basic = BASE64_STANDARD.encode("planteduser:plantedproxy");
    assert_eq!(proxy.headers("proxy-authorization")[0], format!("Basic {basic}"));
    let request = front.requests().pop().unwrap();
    assert_eq!(request.header("x-api-key"), "plantedkeyofmodel");
    let body = String::from_utf8_lossy(&request.body);
    for secret in ["plantedprompt", "plantedargument", "plantedgiven", "plantedpassed"] {
        assert!(body.contains(secret), "{secret}");
    }

    let seen = f.read("ws/seen");
    assert_eq!(seen.split_whitespace().count(), 4, "{seen}");
    for secret in seen.split_whitespace().chain(["planted", &basic, "[redacted]"]) {
        assert!(!log.contains(secret), "{secret} is in:\n{log}");
    }
    assert_eq!(writers(&log), 1);
    has_line(&log, &["gateway{", "/v1/messages", "https://api.anthropic.com", "status=200"]);
    has_line(&log, &["gateway{", "request=2", "Finished", r#"served_model="scripted-model""#]);
    has_line(&log, &["gateway{", &format!("proxy={}", proxy.url)]);
    has_line(&log, &["egress{", "status=403", "blocked.test:80 is not an allowed host"]);
    has_line(&log, &["capture{", "found a new file", ".jsonl"]);
    has_line(&log, &["capture{", "witnessed=true"]);
    assert_eq!(f.path("log").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn it_says_why_a_request_failed_and_why_the_usage_is_a_lower_bound() {
    let upstream = Peer::start(|request, out| {
        if request.body == b"quoted" {
            return reply(out, "400 Bad Request", r#"{"error": {"message": "plantedbody"}}"#);
        }
        let message = json!({"id": "a", "model": "model-a", "usage": {"input_tokens": 5}});
        reply(out, "200 OK", events(&[json!({"type": "message_start", "message": message})]))
    });
    let mut f = Fixture::with_endpoint(&format!("{}/plantedbase", upstream.url));
    log_to_file(&mut f, "info");
    let script = "status cut; status quoted; ANTHROPIC_API_KEY=plantedguess status x
        ROUTE=/v1/files?plantedquery status x";
    f.agent(&[], script).prints("200\n400\n401\n404");
    let log = f.read("log");
    has_line(&log, &["request=1", "state=Cut", r#"served_model="model-a""#]);
    has_line(&log, &["request=2", "status=400"]);
    has_line(&log, &["status=401", "does not hold this run's token"]);
    has_line(&log, &["status=404", "/v1/files is not a model route"]);
    has_line(&log, &["lower bound", "a response broke off"]);
    assert!(!log.contains("planted") && !log.contains(KEY), "{log}");
}

#[test]
fn what_the_agent_names_stays_text_and_is_redacted() {
    let upstream = provider();
    let mut f = Fixture::with_endpoint(&upstream.url);
    log_to_file(&mut f, "trace");
    let script = r#"status $'a m\e[2J\n::error::x##[group]y'
        ROUTE=/$DB_PASSWORD status x
        ROUTE=/$(printf %9000s | tr ' ' x) status x
        echo '{"type": "assistant", "message": "plantedline"}' >>$T
        touch "$(dirname $T)/"$'\e]0;title\a\n::stop-commands::x.jsonl'"#;
    f.agent(&["--env", "DB_PASSWORD=Planted-4711"], script).prints("200\n404\n404");
    let log = f.read("log");
    assert_eq!(writers(&log), 1);
    has_line(&log, &["served_model=", "[2J", "error::x"]);
    has_line(&log, &["found a new file", "title"]);
    has_line(&log, &["/[redacted] is not a model route"]);
    has_line(&log, &["DamagedLine"]);
    assert!(!log.contains(|c: char| c.is_control() && c != '\n') && !log.contains("##["), "{log}");
    assert!(!log.to_lowercase().contains("planted"), "{log}");
    assert!(log.lines().all(|line| line.len() < libc::PIPE_BUF));
}

#[test]
fn the_filter_chooses_what_goes_to_standard_error() {
    let upstream = provider();
    let mut f = Fixture::with_endpoint(&upstream.url);
    f.set("STOCKADE_LOG_FILE", f.at("log"));
    for off in [None, Some("")] {
        if let Some(filter) = off {
            f.set("STOCKADE_LOG", filter);
        }
        assert_eq!(f.sh(&[], "echo out").ok().prints("out").stderr, "");
        assert!(!f.exists("log"));
    }
    f.set("STOCKADE_LOG_FILE", "");
    let mut stderr = |filter: &str| {
        f.set("STOCKADE_LOG", filter);
        f.agent(&["-q"], "status a").prints("200").stderr
    };
    for (filter, shown, hidden) in [
        ("info", STARTED, "DEBUG"),
        (" debug, ", "DEBUG", "TRACE"),
        ("stockade::gateway=trace", "DEBUG gateway{", STARTED),
        ("trace,stockade::gateway=off", "capture{", "gateway{"),
        ("off,stockade=info", STARTED, "DEBUG"),
    ] {
        let log = stderr(filter);
        assert!(log.contains(shown) && !log.contains(hidden), "{filter}:\n{log}");
    }
}

#[test]
fn a_bad_filter_refuses_the_launch() {
    let mut f = Fixture::new();
    for filter in ["dbug", "stockade=loud", "rmcp=trace", "stockades", "stockade[plan]=debug"] {
        f.set("STOCKADE_LOG", filter);
        f.sh(&["--receipt", "../receipt"], "touch ran")
            .refuses("invalid_arguments", "STOCKADE_LOG:");
        let refusal: Value = serde_json::from_str(&f.read("receipt")).unwrap();
        assert_eq!(refusal["error"]["code"], "invalid_arguments");
        assert!(!f.exists("ws/ran") && f.sessions() == 0);
    }
    f.run(&["--version"]).ok();
}

#[test]
fn dependencies_do_not_log() {
    // rmcp logs each message that it receives.
    let mut f = Fixture::new();
    log_to_file(&mut f, "trace");
    let mut server = f.start(&["mcp", "--tools", "operator"]);
    let client = json!({"name": "plantedname", "version": "1"});
    let params = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    server.send(&lines(&[
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params}),
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}),
    ]));
    assert!(server.line().contains("serverInfo") && server.line().contains("tools"));
    server.close_stdin();
    server.finish().ok();
    let log = f.read("log");
    assert_eq!(writers(&log), 1);
    assert!(!log.contains("rmcp") && !log.contains("planted"), "{log}");
}

#[test]
fn nothing_that_a_run_could_have_planted_is_written_through() {
    let mut f = Fixture::new();
    f.write("outside/victim", "mine\n");
    f.sh(&[], "ln -s ../outside/victim link; ln -s ../outside/new dangling; ln -s ../outside dir; mkfifo fifo").ok();
    f.host("ln ../outside/victim hard");
    f.set("STOCKADE_LOG", "debug");
    for (path, why) in [
        ("link", "symbolic link"),
        ("dangling", "symbolic link"),
        ("dir/new", "symbolic link"),
        ("hard", "hard link"),
        ("fifo", "No such device"),
        ("../outside", "Is a directory"),
        ("missing/log", "No such file"),
    ] {
        f.set("STOCKADE_LOG_FILE", path);
        f.sh(&[], "touch ran").refuses("invalid_arguments", "STOCKADE_LOG_FILE").says(why);
    }
    assert_eq!(f.read("outside/victim"), "mine\n");
    assert!(!f.exists("outside/new") && !f.exists("ws/ran"));

    f.host("rm hard");
    f.set("STOCKADE_LOG_FILE", "../outside/victim");
    f.sh(&[], "touch ran").ok();
    let appended = f.read("outside/victim");
    assert!(appended.starts_with("mine\n") && appended.contains(STARTED), "{appended}");
}

#[test]
fn the_agent_gets_neither_the_variables_nor_the_descriptor() {
    let mut f = Fixture::new();
    let look = "env | grep -e ^STOCKADE_LOG -e ^STOCKADE_OTHER; ls /proc/$$/fd; true";
    f.set("STOCKADE_OTHER", "passed");
    f.set("STOCKADE_LOG", "trace");
    for file in [String::new(), f.at("log")] {
        f.set("STOCKADE_LOG_FILE", file);
        f.sh(&["--env", "STOCKADE_*"], look).ok().prints("STOCKADE_OTHER=passed\n0\n1\n2");
    }
    f.sh(&["--env", "STOCKADE_LOG=warn"], "echo $STOCKADE_LOG").prints("warn");
}

#[test]
fn jobs_log_where_their_starter_does_and_not_in_their_own_output() {
    let upstream = provider();
    let mut f = Fixture::with_endpoint(&upstream.url);
    f.install_agent("status a >&2; env | grep ^STOCKADE_LOG >&2; true");
    let job = |id: &str| json!({"id": id, "command": ["claude", "-p"]});
    f.write("jobs.jsonl", lines(&[job("one"), job("two")]));
    f.set("STOCKADE_LOG", "debug");
    let out = f.run(&["batch", "../jobs.jsonl", "-j", "2", "--json"]).ok();
    assert_eq!(out.stderr.matches("the provider answered").count(), 2, "{}", out.stderr);
    let summary: Value = serde_json::from_str(&out.stdout).unwrap();
    let stdout = Path::new(text(&summary["jobs"][0]["stdout"]));
    assert_eq!(fs::read_to_string(stdout.with_file_name("stderr")).unwrap(), "200\n");

    log_to_file(&mut f, "debug");
    f.write("more.jsonl", lines(&[job("three"), job("four")]));
    f.run(&["batch", "../more.jsonl", "-j", "2"]).ok();
    assert_eq!(writers(&f.read("log")), 3);

    let start = |f: &Fixture| stockade::Run::new(["claude", "-p"]).through(f.command(&[])).start();
    assert_eq!(start(&f).unwrap().wait().unwrap().exit_code, 0);
    assert_eq!(writers(&f.read("log")), 4);
    assert_eq!(f.read("log").matches("the provider answered").count(), 3);

    let (_service, mut client) = f.serve();
    let ticket = client.call("run.launch", json!({"command": ["claude", "-p"]}));
    client.call("run.wait", json!({"session": ticket["session"]}));
    assert_eq!(f.read("log").matches("the provider answered").count(), 4);

    f.set("STOCKADE_LOG", "dbug");
    assert_eq!(start(&f).err().unwrap().code, "invalid_arguments");
}
