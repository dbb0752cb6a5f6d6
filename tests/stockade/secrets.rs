//! What counts as a secret of a launch, and the files that a caller names: none leaves by default.

use serde_json::{Value, json};

use crate::redaction::{assert_absent, outputs, says};
use crate::support::records::{append, claude, lines};
use crate::support::service::and;
use crate::support::{Fixture, OutputOf, text};

const PLAIN: &str = "plum-orchard-at-dusk";

/// Installs an agent whose answer is `words`.
fn answering(f: &Fixture, words: &str) {
    claude::stand_in(f, &append("$T", &[claude::prompt("task"), says(words)]));
}

fn document(f: &Fixture, name: &str) -> Value {
    serde_json::from_str(&f.read(name)).unwrap()
}

/// What `--receipt` makes of an answer.
#[track_caller]
fn shown(f: &Fixture, options: &[&str], arguments: &[&str], words: &str) -> String {
    answering(f, words);
    f.run(&[&["--receipt", "../r.json"], options, &["claude", "-p"], arguments].concat()).ok();
    text(&document(f, "r.json")["result"]).into()
}

#[test]
fn a_passed_value_is_a_secret_whatever_its_name_and_stays_one() {
    let mut f = Fixture::new();
    let (dsn, key) = ("https://pearmeadowkey@errors.example.test/7", "pearmeadowkey");
    f.set("SENTRY_DSN", dsn);
    f.set("APP_ONE", PLAIN);
    let options = ["--env", "SENTRY_DSN", "--env", "APP_*", "--env", "DB_PASS=hunt3r"];
    let words = format!("{dsn} {key} {PLAIN} hunt3r");
    assert_eq!(shown(&f, &options, &[], &words), ["[redacted]"; 4].join(" "));
    f.env.retain(|(name, _)| name != "SENTRY_DSN" && name != "APP_ONE");
    assert_absent(&outputs(&f, &[]), &[key, PLAIN, "hunt3r"]);

    let mut f = Fixture::new();
    f.set("SENTRY_DSN", dsn);
    f.sh(&["--env", "SENTRY_DSN", "--secret", "SENTRY_DSN"], "true").ok();
    f.assert_no_file_holds("state", key);
}

#[test]
fn a_passed_password_may_be_a_plain_word_and_a_commits_id_is_no_secret() {
    let f = Fixture::new();
    let [one, other] = ["9c1e7b4a2d", "3f8a6c0d5e"].map(|part| part.repeat(4));
    let (sha, link) =
        (format!("GITHUB_SHA={one}"), format!("https://forge.test/a/b/commit/{other}"));
    let passed =
        ["DB_PASSWORD=swordfish", "CONN=Server=db;Pwd=Zq8wK3mN7pL2xV9b", "USE_TOKEN=true", &sha];
    let options: Vec<_> = passed.iter().flat_map(|rule| ["--env", rule]).collect();
    let (secrets, rest) = ("swordfish Zq8wK3mN7pL2xV9b", format!("true {one} {other}"));
    let result = shown(&f, &options, &[&link], &format!("{secrets} {rest}"));
    assert_eq!(result, format!("[redacted] [redacted] {rest}"));
}

#[test]
fn ordinary_values_wreck_nothing() {
    let f = Fixture::new();
    let today = &jiff::Timestamp::now().to_string()[..10];
    let (path, day) = (format!("OUT={}/report.xml", f.at("ws")), format!("DAY={today}"));
    let plain = ["CI=1", "NODE_ENV=production", "DEBUG=true", "TZ=Europe/Berlin", &path];
    let mut options: Vec<_> = plain.iter().flat_map(|rule| ["--env", rule]).collect();
    options.extend(["--env", "AWS_REGION=eu-west-1", "--not-secret", "AWS_REG*"]);
    let words = format!("{} eu-west-1", plain.join(" "));
    assert_eq!(shown(&f, &options, &[], &words), words);
    let stored = format!("{}/../receipt.json", text(&f.receipt()["paths"]["evidence"]));
    assert_eq!(f.read("r.json"), f.read(&stored));

    // These are in the receipt's own times, keys and words.
    let options = ["--env", &day, "--env", "A=cache_read", "--env", "B=run_started"];
    assert_eq!(shown(&f, &options, &[], "a cache_read"), "a [redacted]");
    let (copy, whole) = (document(&f, "r.json"), f.receipt());
    assert_eq!([&copy["started_at"], &copy["usage"]], [&whole["started_at"], &whole["usage"]]);
    assert!(f.run(&["logs", "--json"]).ok().stdout.contains("\"run_started\""));
}

#[test]
fn a_declared_secret_goes_whatever_its_length_and_the_records_stay_whole() {
    for (value, words, expected) in [
        ("4821", "pin4821, 4821.", "pin[redacted], [redacted]."),
        ("1", "1 of 12", "[redacted] of 12"),
        ("name", "my name", "my [redacted]"),
        ("full", "it is full", "it is [redacted]"),
        ("completed", "completed!", "[redacted]!"),
    ] {
        let (mut f, other) = (Fixture::new(), Fixture::new());
        f.set("DOOR", value);
        assert_eq!(shown(&f, &["--secret", "DOOR"], &[], words), expected);
        f.set("DOOR", "");
        assert_absent(&outputs(&f, &[]), &[words]);
        other.run(&["import", &f.at("bundle")]).ok();
        let id = f.receipt()["session"].take();
        other.run(&["verify", text(&id)]).ok();
        let imported = other.json(&["show", text(&id)]);
        assert_eq!([&imported["result"], &imported["ending"]["kind"]], [expected, "completed"]);
        other.run(&["export", text(&id), "--format", "html"]).ok();
    }
}

#[test]
fn a_secret_is_declared_by_a_name_that_is_set() {
    let mut f = Fixture::new();
    f.set("DOOR", "SESAME");
    f.sh(&["--secret", "DORO"], "true").refuses("invalid_arguments", "DORO names no variable");
    for mistake in ["SESAME", "DOOR=SESAME", "open sesame", "sesame"] {
        let said = f.sh(&["--secret", mistake], "true").refuses("invalid_arguments", "entry 1");
        assert!(!said.stderr.to_lowercase().contains("sesame"), "{said:?}");
    }
    f.write("own.toml", "extends = 'workspace'\nsecret = ['DOOR', 'WINDOW']");
    assert_eq!(shown(&f, &["--policy", "../own.toml"], &[], "SESAME"), "[redacted]");
    assert!(f.receipt()["warnings"].to_string().contains("WINDOW is not set"));
}

#[test]
fn credentials_inside_arguments_are_secrets() {
    let f = Fixture::new();
    let server = |fields: Value| json!({"mcpServers": {"a": fields}}).to_string();
    let random = "q7Zk2Xw9Lm4Pv8Rt1Yb6";
    let secret = [
        ("--mcp-config", server(json!({"url": format!("https://a.test/mcp?k={PLAIN}")})), PLAIN),
        ("--mcp-config", server(json!({"url": "https://a.test/?key=abc123"})), "abc123"),
        ("--mcp-config", server(json!({"url": format!("https://a.test/s/{random}/mcp")})), random),
        ("--mcp-config", server(json!({"headers": {"X-A": format!("Bearer {PLAIN}")}})), PLAIN),
        ("--mcp-config", server(json!({"env": {"WHATEVER": PLAIN}})), PLAIN),
        ("--mcp-config", server(json!({"args": ["--api-key", PLAIN]})), PLAIN),
        ("-c", format!("mcp_servers.a.env={{ B = '{PLAIN}' }}"), PLAIN),
        ("-c", format!("mcp_servers.a.url=https://a.test/?k={PLAIN}"), PLAIN),
        ("-H", format!("X-A: {PLAIN}"), PLAIN),
        ("-e", format!("WHATEVER={PLAIN}"), PLAIN),
        ("-x", format!("--url=https://a.test/?k={}", PLAIN.replace('-', "%2D")), PLAIN),
        ("-x", format!("Fetch https://a.test/?token={PLAIN}, and go on"), PLAIN),
        ("-x", format!("Use postgres://me:{PLAIN}@db/app for it"), PLAIN),
    ];
    let harmless = [
        ("-x", format!("Read https://a.test/search?q={PLAIN} and sum it up"), PLAIN),
        ("-x", "https://a.test/mcp?transport=streamable-http".into(), "streamable-http"),
        ("-c", "model_providers.a.env_key=COMPANY_API_KEY".into(), "COMPANY_API_KEY"),
        ("-c", format!("model={PLAIN}"), PLAIN),
        ("-c", format!("CI=1 make\n{PLAIN}"), PLAIN),
        ("--mcp-config", server(json!({"env": {"A": "${FROM_OUTSIDE}"}})), "${FROM_OUTSIDE}"),
    ];
    for (is_secret, cases) in [(true, &secret[..]), (false, &harmless[..])] {
        for (option, argument, value) in cases {
            // The label stands for any text in which the value turns up by itself.
            let own = ["run", "--receipt", "../r.json", "--label", &format!("seen=a {value}")];
            f.run(&[&own[..], &["--", "true", option, argument]].concat()).ok();
            let expected = format!("a {}", if is_secret { "[redacted]" } else { value });
            assert_eq!(document(&f, "r.json")["labels"]["seen"], expected, "{argument}");
        }
    }
    f.run(&["run", "--", "true", secret[0].0, &secret[0].1]).ok();
    assert_absent(&outputs(&f, &[]), &[PLAIN]);
}

#[test]
fn the_receipt_and_the_events_are_redacted_unless_asked_and_the_signature_holds() {
    let mut f = Fixture::new();
    f.set("VALUE", PLAIN);
    f.host("ssh-keygen -q -t ed25519 -N '' -f ../key; echo \"ci $(cat ../key.pub)\" >../signers");
    answering(&f, PLAIN);
    let options = "--env VALUE --receipt ../r.json --events ../events --sign-key ../key";
    for more in ["", " --unredacted"] {
        f.run(&format!("{options}{more} claude -p").split(' ').collect::<Vec<_>>()).ok();
        let is_redacted = more.is_empty();
        for file in ["r.json", "events"] {
            assert_eq!(f.read(file).contains(PLAIN), !is_redacted, "{file}");
        }
        assert_eq!(document(&f, "r.json")["redacted"] == true, is_redacted);
        let events = f.read("events");
        assert!(events.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()));
        assert_eq!(
            events.lines().count(),
            f.read(text(&f.receipt()["paths"]["events"])).lines().count()
        );
        f.host("ssh-keygen -Y verify -f ../signers -I ci -n stockade-receipt -s ../r.json.sig <../r.json");
        f.run(&["verify", "--signers", "../signers"]).ok();
        assert_eq!(f.receipt()["result"], PLAIN);
    }
    // `--unredacted` is not kept for the next run.
    f.run(&["resume", "--events", "../events", "--", "-p"]).ok();
    assert!(f.read("events").contains("[redacted]"));

    f.host("find ../state -name '*secrets.json' -delete");
    answering(&f, &format!("again {PLAIN}"));
    f.run(&["resume", "--receipt", "../r.json", "--events", "../events", "--", "-p"]).ok();
    assert!(!(f.read("r.json") + &f.read("events")).contains(PLAIN));
    assert_eq!(document(&f, "r.json")["session"], f.receipt()["session"]);
}

#[test]
fn a_refused_launch_quotes_no_secret() {
    let f = Fixture::new();
    let mistake = format!("https://a.test/?k={PLAIN}");
    let said = f.sh(&["--receipt", "../r.json", "--timeout", &mistake], "true").exits(125).stderr;
    assert!(said.contains("?k=[redacted]") && f.read("r.json").contains("?k=[redacted]"), "{said}");
}

#[test]
fn a_batchs_summary_is_redacted_unless_asked() {
    let mut f = Fixture::new();
    f.set("VALUE", PLAIN);
    answering(&f, PLAIN);
    let job = json!({"command": ["claude", "-p"], "secret": ["VALUE"], "receipt": "../r.json"});
    f.write("jobs.jsonl", lines(&[job]));
    let batch = ["batch", "../jobs.jsonl", "--summary", "../summary.json"];
    assert_eq!(f.json(&batch)["jobs"][0]["result"], "[redacted]");
    assert_eq!(document(&f, "summary.json")["jobs"][0]["result"], "[redacted]");
    assert_eq!(document(&f, "r.json")["result"], "[redacted]");
    f.command(&batch).arg("--unredacted").output_of().ok();
    assert_eq!(document(&f, "summary.json")["jobs"][0]["result"], PLAIN);
}

#[test]
fn the_service_answers_with_the_whole_receipt_and_redacts_its_files() {
    let f = Fixture::new();
    answering(&f, PLAIN);
    let (_service, mut client) = f.serve();
    for (unredacted, expected) in [(false, "[redacted]"), (true, PLAIN)] {
        let (session, _) = client.bound_session(&f);
        let env = json!({"VALUE": PLAIN, "OWN": session["session"]});
        let file = format!("{unredacted}.json");
        let run = json!({"command": ["claude", "-p"], "env": env, "receipt": f.at(&file), "unredacted": unredacted});
        client.call("run.start", and(&session, run));
        assert_eq!(client.call("run.wait", session.clone())["result"], PLAIN);
        assert!(client.call("events.list", session).to_string().contains(PLAIN));
        crate::support::eventually("the receipt is handed over", || f.exists(&file));
        assert_eq!(document(&f, &file)["result"], expected);
    }
}
