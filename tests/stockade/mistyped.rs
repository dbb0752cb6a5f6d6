//! A protection that was plainly meant for another path refuses the launch, wherever it is written.

use serde_json::json;

use crate::support::Fixture;
use crate::support::service::and;
use crate::support::table::{DENIED, Works, table};

const REFUSED: &str = "invalid_write_contract";

fn project() -> Fixture {
    let f = Fixture::new();
    for file in ["secrets/key", "other/file", "src/main.c", "server/.env", "app.yaml", "v1/a.md"] {
        f.write(&format!("ws/{file}"), "before");
    }
    f
}

#[test]
fn each_kind_of_slip_is_refused_and_named() {
    let f = project();
    f.write("outside/.git/HEAD", "");
    f.write("outside/secrets/key", "");
    let meant = format!("did you mean {}?", f.at("ws/secrets"));
    let (other_checkout, absolute_slip) = (f.at("outside/secrets"), f.at("ws/secrest"));
    for (path, detail) in [
        ("/secrets", meant.as_str()),
        ("../secrets", &meant),
        ("~/secrets", &meant),
        ("ws/secrets", &meant),
        (&other_checkout, &meant),
        (&absolute_slip, &meant),
        ("Secrets", &meant),
        ("secret", &meant),
        (".secrets", &meant),
        ("secrets.", &meant),
        ("scr/generated", "ws/src/generated?"),
        ("secrets/keys", "ws/secrets/key?"),
        ("app.yml", "ws/app.yaml?"),
        (".env", "ws/server/.env?"),
        ("secrets, other", "a list"),
        ("secrets,other", "a list"),
        ("secrets other", "a list"),
        ("secrets/key other/file", "a list"),
        ("secrets:other", "a list"),
        ("'secrets'", "a quote"),
        ("“secrets”", "a quote"),
        (" secrets", "blank"),
        ("secrets/ ", "blank"),
        ("$PWD/secrets", "a variable"),
        ("${SECRETS}", "a variable"),
        ("secret?", "a pattern"),
        ("~nobody/secrets", "`~/`"),
        ("!secrets", "no meaning"),
        ("file:///secrets", "a URL"),
        ("app.yaml/password", "is a file"),
        ("/nowhere/later", "no grant covers"),
    ] {
        f.sh(&["--protect", path], "touch ran")
            .refuses(REFUSED, &format!("--protect: `{path}`"))
            .says(detail);
    }
    for path in ["secrets\r", "sec\u{200b}rets"] {
        f.sh(&["--protect", path], "touch ran").refuses(REFUSED, "invisible");
    }
    assert_eq!((f.exists("ws/ran"), f.sessions()), (false, 0));
}

#[test]
fn a_path_from_the_wrong_directory_is_refused() {
    let f = project();
    f.write("ws/server/deep/er/key", "");
    let from_above = ["-C", "server", "--protect", "server/.env"];
    f.sh(&from_above, "true").refuses(REFUSED, "ws/server/.env?");
    f.write("ws/server/deep/policy.toml", "extends = 'workspace'\nprotect = ['er/key']");
    f.sh(&["--policy", "server/deep/policy.toml"], "true")
        .refuses(REFUSED, "policy.toml: protect: `er/key`")
        .says("ws/server/deep/er/key?");
}

#[test]
fn what_does_not_exist_yet_can_be_protected() {
    let f = project();
    let paths =
        ["later/on", "my notes", "v2", "v1/b.md", "src/main.h", "app.yml", "secret/.", "[id]/."];
    let mut options = paths.map(|path| ["--protect", path]).concat();
    // The last is what makes `app.yml` no oversight.
    options.extend(["--protect", "~/.aws", "--protect", "../outside", "--protect", "app.yaml"]);
    let rows = [
        ("mkdir later && echo >later/other && echo >secrets/key", Works),
        ("echo >later/on", DENIED),
        ("echo >'my notes'", DENIED),
        ("mkdir v2", DENIED),
        ("echo >v1/b.md", DENIED),
        ("echo >src/main.h", DENIED),
        ("echo >app.yml", DENIED),
        ("mkdir secret", DENIED),
        ("mkdir '[id]'", DENIED),
    ];
    table(&f, &options, &rows);
}

#[test]
fn a_session_resumes_whatever_has_appeared_since() {
    let f = project();
    f.sh(&["--protect", "output"], "mkdir -p outputs").ok();
    f.run(&["resume", "--", "-c", "mkdir output"]).exits(1).says("Permission denied");
    f.run(&["resume", "--protect", "/secrets"]).refuses(REFUSED, "`/secrets`");
}

#[test]
fn policies_contracts_and_batches_are_checked_too() {
    let mut f = project();
    f.write("slip.toml", "protect = ['/secrets']");
    f.write("child.toml", "extends = 'slip.toml'\nwrite = ['.']");
    f.sh(&["--policy", "../child.toml"], "true").refuses(REFUSED, "slip.toml: protect: `/secrets`");
    for key in ["protect", "hide", "allow_hosts", "require_model"] {
        f.write("table.toml", format!("write = ['.']\n[args]\nclaude = []\n{key} = ['secrets']"));
        f.sh(&["--policy", "../table.toml"], "true")
            .refuses("invalid_policy", "above the `[args]`");
    }

    let contract = |key: &str, path: &str| {
        json!({"execution_root": ".", "allowed_prefixes": ["."], key: [path]}).to_string()
    };
    for (key, path, detail) in [
        ("protected_paths", "/secrets", "protected_paths: `/secrets`"),
        ("protected_path", "secrets", "did you mean `protected_paths`?"),
        ("protect", "secrets", "did you mean `protected_paths`?"),
        ("deny_write", "secrets", "did you mean `protected_paths`?"),
        ("markdown_only_prefix", ".", "did you mean `markdown_only_prefixes`?"),
        ("markdownOnly", ".", "did you mean `markdown_only_prefixes`?"),
        ("read_root", "src", "did you mean `read_roots`?"),
        ("hidden_paths", "secrets", "belongs in an option or a policy"),
        ("allow_hosts", "a.test", "belongs in an option or a policy"),
    ] {
        f.write("contract.json", contract(key, path));
        f.sh(&["--contract", "../contract.json"], "true").refuses(REFUSED, detail);
    }
    f.write("contract.json", contract("repo_roots", "."));
    f.sh(&["--dry-run", "--contract", "../contract.json"], "true").ok();
    f.write("jobs", r#"{"command": ["true"], "protect": ["/secrets"]}"#);
    f.run(&["batch", "../jobs"]).refuses(REFUSED, "`/secrets`");
    f.write("jobs", r#"{"command": ["true"], "protect": ["secrets"], "protect": ["other"]}"#);
    f.run(&["batch", "../jobs"]).refuses("invalid_arguments", "`protect` is repeated");
    f.set("AXM_WRITE_CONTRACT", contract("protected_paths", "secret"));
    f.sh(&[], "true").refuses(REFUSED, "`secret`");
    assert_eq!(f.sessions(), 0);
}

#[test]
fn a_binding_is_checked_once_when_it_is_made() {
    let f = project();
    let (_service, mut client) = f.serve();
    let (session, _) = client.bound_session(&f);
    let binding = |path: &str| {
        let contract = json!({
            "execution_root": f.at("ws"), "allowed_prefixes": ["."], "protected_paths": [path],
        });
        and(&session, json!({"contract": contract}))
    };
    assert_eq!(client.fails("contract.bind", binding("/secrets")), REFUSED);
    client.call("contract.bind", binding("output"));
    f.write("ws/outputs/made", "");
    let answer = client.call("contract.check", and(&session, json!({"path": "output"})));
    assert_eq!(answer["write"], false);
    let run = and(&session, json!({"command": ["true"]}));
    let twice = client.request("run.start", and(&run, json!({"protect": ["secrets"]})));
    let twice = twice.replace(r#""protect":"#, r#""protect":["other"],"protect":"#);
    assert!(client.exchange(&twice)["error"].to_string().contains("`protect` is repeated"));
    client.call("run.start", run);
    client.call("run.wait", session);
}
