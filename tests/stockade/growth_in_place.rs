//! A store that its CLI writes anew with each message is stored once too, however often it is resumed.

use serde_json::json;

use crate::support::{Fixture, files_in, text};

/// Each run adds two prompts of 20 KB that end in their numbers, each with a response of 7 tokens.
const AGENT: &str = r#"import json, os, sqlite3, sys
home, kind = os.path.expanduser("~"), sys.argv[1]
items = json.load(open(f"{home}/items")) if os.path.exists(f"{home}/items") else []
for _ in range(2):
    n = len(items) // 2 + 1
    words = " ".join(str(n * word) for word in range(1000, 5000))
    prompt = f'{words} ]}}"\\ {os.environ["ANTHROPIC_API_KEY"]} prompt-{n}.'
    if kind == "forge":
        usage = {"prompt_tokens": {"actual": 7}, "completion_tokens": {"actual": n}, "cached_tokens": {"actual": 0}}
        items += [{"message": {"text": {"role": "User", "content": prompt}}},
                  {"message": {"text": {"role": "Assistant", "content": "done", "model": "m"}}, "usage": usage}]
        db = sqlite3.connect(f"{home}/.forge/.forge.db", isolation_level=None)
        db.execute("CREATE TABLE IF NOT EXISTS conversations (conversation_id PRIMARY KEY, context, created_at)")
        db.execute("REPLACE INTO conversations VALUES ('c', ?, 1)", [json.dumps({"messages": items})])
    else:
        items += [{"type": "message", "role": "user", "text": prompt},
                  {"type": "response", "id": f"r{n}", "model": "m", "usage": {"input": 7, "output": n}}]
        document = {"version": 1, "agent_version": str(n), "records": items}
        json.dump(document, open(f"{home}/.sidecar/sessions/s.json", "w"), indent=2)
json.dump(items, open(f"{home}/items", "w"))
"#;
const KINDS: [&str; 2] = ["sidecar-session", "forge"];

fn started(kind: &str) -> Fixture {
    let mut f = Fixture::new();
    f.set("ANTHROPIC_API_KEY", "made-up-key-0123456789");
    f.write("ws/agent.py", AGENT);
    f.script("bin/agent", &format!("exec python3 agent.py {kind}"));
    let contract = f.run(&["harness", "show", kind]).ok().stdout;
    let contract = contract.replace("\"pre-minted\"", "\"in-store\"");
    f.write(
        "own.toml",
        contract.replace("kind = \"api\"", "kind = \"args\"\nargs = [\"--id\", \"{id}\"]"),
    );
    f.run(&["run", "-q", "--gateway", "off", "--harness", "../own.toml", "agent"]).ok();
    f
}

fn resume(f: &Fixture) {
    f.run(&["resume", "-q"]).ok();
}

fn exported(f: &Fixture, session: &str) -> String {
    f.run(&["export", session, "--format", "atif"]).ok().stdout
}

#[test]
fn ten_times_the_runs_cost_at_most_twelve_times_the_disk() {
    for kind in KINDS {
        let f = started(kind);
        let size = || -> u64 { f.host("du -sb ../state | cut -f1").trim().parse().unwrap() };
        resume(&f);
        let few = size();
        (3..=20).for_each(|_| resume(&f));
        assert!(size() <= 12 * few, "{kind}: {few} {}", size());
        let receipt = f.receipt();
        assert_eq!(receipt["usage"]["input"], json!(14));
        f.host("find ../state/sessions/*/runs/20/evidence -type f -exec jq empty {} +");

        f.run(&["verify"]).ok();
        f.run(&["export", "-o", "../all.bundle"]).ok();
        let elsewhere = Fixture::new();
        elsewhere.run(&["import", &f.at("all.bundle")]).ok();
        elsewhere.assert_no_file_holds("state", "made-up-key");
        for f in [&f, &elsewhere] {
            let exported = exported(f, text(&receipt["session"]));
            assert!(exported.contains("prompt-40.") && !exported.contains("prompt-38."), "{kind}");
        }
    }
}

#[test]
fn a_condensed_copy_outlasts_recovery_and_a_lost_part_starts_a_whole_one() {
    let f = started(KINDS[0]);
    let (native, condensed) = (".sidecar/sessions/s.json", ".condensed/.sidecar/sessions/s.json");
    let copies = || files_in(text(&f.receipt()["paths"]["evidence"]));
    resume(&f);
    resume(&f);
    assert_eq!(copies(), [condensed]);
    // To make the receipt again, the copy is expanded and condensed anew.
    let stored = || f.host(&format!("cat ../state/sessions/*/runs/3/evidence/{condensed}"));
    let first = stored();
    f.host("cd ../state/sessions/*; rm runs/3/receipt.* spare/3.*; mv home/.sidecar/sessions/s.json ..");
    assert_eq!(copies(), [condensed]);
    assert_eq!(stored(), first);

    f.host(
        "cd ../state/sessions; mv s.json ses_*/home/.sidecar/sessions; rm -r ses_*/runs/2/evidence",
    );
    resume(&f);
    assert_eq!(copies(), [native]);
    resume(&f);
    assert_eq!(copies(), [condensed]);
    assert!(exported(&f, text(&f.receipt()["session"])).contains("prompt-10."));
}
