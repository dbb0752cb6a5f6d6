//! Keys stay outside: in variables, settings, arguments and helpers, and in what is stored.

use serde_json::json;

use crate::support::peer::{KEY, Peer, message, provider, reply};
use crate::support::records::{append, claude, codex};
use crate::support::{Fixture, files_in, text};

/// Prints what a tool could find: its variables, its own files, and those of each process
/// above it as far as the supervisor.
pub const DUMP: &str = "{ { env; find ~ $TMPDIR -type f -size -999k -exec cat {} +; p=$$; \
    while cat /proc/$p/environ /proc/$p/cmdline; ! grep -qx stockade /proc/$p/comm; \
    do p=$(grep ^PPid /proc/$p/status | cut -f2); done; } 2>&1; }";

/// Asserts that `secret` is in no file of the workspace or the state directory.
#[track_caller]
pub fn is_nowhere(f: &Fixture, secret: &str) {
    let dump = String::from_utf8_lossy(&f.read_bytes("ws/dump")).into_owned();
    // The dump has the agent's own token, went past the keeper, and was refused what it lacks.
    for part in ["stockade-", "agent-keeper", "/environ: Permission denied"] {
        assert!(dump.contains(part), "no {part:?} in the dump");
    }
    f.assert_no_file_holds("ws", secret);
    f.assert_no_file_holds("state", secret);
}

#[test]
fn no_copy_of_a_key_reaches_the_agent() {
    let upstream = provider();
    let mut f = Fixture::with_endpoint(&upstream.url);
    let [stored, header, given, unused] =
        ["stored", "header", "given", "unused"].map(|it| format!("dummy-{it}-key/0123456789"));
    f.set("ANTHROPIC_ADMIN_KEY", &unused);
    f.set("COPY", format!("x{KEY}x"));
    f.set("ANTHROPIC_CUSTOM_HEADERS", format!("X-Team: blue\nX-Proxy-Key: Bearer {header}"));
    let mcp = json!({"tool": {"env": {"SAME": KEY, "OWN_TOKEN": "an-mcp-secret"}}});
    let config = json!({"primaryApiKey": stored, "customApiKeyResponses": {"approved": [KEY[KEY.len() - 20..]]}, "mcpServers": mcp});
    f.write("home/.claude.json", config.to_string().replace('/', "\\/"));
    f.write(
        "home/.claude/settings.json",
        json!({"env": {"ANTHROPIC_AUTH_TOKEN": "short"}}).to_string(),
    );
    f.write("home/.claude/status.sh", format!("curl -H 'x-api-key: {KEY}'"));
    f.install_agent(&format!(
        r#"{DUMP} >dump; cat "${{ARGS[-1]}}" >>dump; grep -c short ~/.claude/settings.json
        status a -H "$(sed -n 2p <<<"$ANTHROPIC_CUSTOM_HEADERS")" -H "authorization: Bearer $(grep -o 'stockade-[0-9a-f]*' ~/.claude/settings.json)"
        ANTHROPIC_API_KEY=$ANTHROPIC_ADMIN_KEY status a
        {}"#,
        append("$T", &[claude::answer("a", 100, 10)])
    ));
    let settings = json!({"env": {"CLAUDE_CODE_OAUTH_TOKEN": given}}).to_string();
    let set = format!("ANTHROPIC_API_KEY={KEY}");
    let first = ["--env", "COPY", "--env", &set, "claude", "-p", "--settings", &settings];
    let plan = f.run(&[&["--dry-run"], &first[..]].concat()).ok().stdout;
    assert!(!plan.contains("dummy-") && plan.contains(&upstream.url));
    for args in [&first[..], &["resume", "--", "-p"]] {
        f.run(args).ok().prints("0\n200\n401");
        for secret in [&KEY[KEY.len() - 20..], &stored, &header, &given, &unused] {
            is_nowhere(&f, secret);
        }
        let request = upstream.requests().pop().unwrap();
        let seen = ["x-api-key", "x-proxy-key", "authorization"].map(|name| request.header(name));
        assert_eq!(seen, [KEY, &format!("Bearer {header}"), "Bearer short"]);
    }
    let receipt = f.receipt();
    assert_eq!(
        receipt["readable_secrets"],
        json!(["mcpServers.tool.env.OWN_TOKEN in ~/.claude.json"])
    );
    assert!(
        files_in(text(&receipt["paths"]["home"]))
            .iter()
            .all(|file| file.ends_with(".jsonl") || file == ".profile")
    );
}

#[test]
fn a_providers_key_goes_to_that_provider_alone() {
    let (chosen, other) = (provider(), provider());
    let mut f = Fixture::new();
    let config = format!(
        "model_provider = 'a'\n[model_providers.a]\nbase_url = '{}'\nenv_key = 'A'\n\
         [model_providers.b]\nbase_url = '{}'\nenv_key = 'B'\n",
        chosen.url, other.url
    );
    f.write("home/.codex/config.toml", config);
    f.write(
        "home/.codex/work.config.toml",
        "model_providers.c.experimental_bearer_token = 'dummy-c'",
    );
    f.write("home/.codex/auth.json", r#"{"OPENAI_API_KEY": "dummy-file"}"#);
    ["A", "B", "CODEX_API_KEY", "OPENAI_API_KEY"]
        .iter()
        .for_each(|name| f.set(name, format!("dummy-{name}")));
    let script = r#"url=$(grep -o 'http://127[^"]*' <<<"$*")
        for token in $A $B $CODEX_API_KEY $OPENAI_API_KEY; do
          curl -so /dev/null -w '%{http_code} ' -H "authorization: Bearer $token" -d r $url/responses
        done; { env; cat ~/.codex/*.*; } | grep dummy"#;
    codex::stand_in(&f, script);
    f.run(&["codex", "exec"]).prints("200 401 401 401");
    f.run(&["codex", "exec", "-c", "model_provider=b"]).prints("401 200 401 401");
    assert_eq!(
        [chosen.headers("authorization"), other.headers("authorization")],
        [["Bearer dummy-A"], ["Bearer dummy-B"]]
    );

    f.run(&["--env", "OPENAI_API_KEY", "codex", "exec"])
        .prints("200 401 401 401 OPENAI_API_KEY=dummy-OPENAI_API_KEY");
    assert_eq!(f.receipt()["readable_secrets"], json!(["$OPENAI_API_KEY"]));
}

#[test]
fn a_key_helper_runs_outside_and_again_after_a_refusal() {
    let upstream = Peer::start(|request, out| match request.header("x-api-key") {
        "dummy-helped-key-number-1" => reply(out, "401 Expired", ""),
        _ => reply(out, "200 OK", message("a", "m", 1, 2)),
    });
    let mut f = Fixture::with_endpoint(&upstream.url);
    f.set("ANTHROPIC_API_KEY", "");
    f.script(
        "home/.claude/key.sh",
        "echo >>calls; printf 'dummy-helped-key-%s-%s\\n' number $(wc -l <calls)",
    );
    f.write("home/.claude/settings.json", r#"{"apiKeyHelper": "~/.claude/key.sh"}"#);
    f.script("ws/bin/wc", "touch planted");
    f.prepend_path(&f.at("ws/bin"));
    let script = format!(
        r#"ANTHROPIC_API_KEY=$($(grep -o 'echo [^"]*' ~/.claude/settings.json)); status a; status a; status a; ls ~/.claude; {DUMP} >dump"#
    );
    f.install_agent(&script);
    f.run(&["--dry-run", "claude", "-p"]).ok();
    assert!(!f.exists("home/calls"));
    f.run(&["claude", "-p"]).prints("401\n200\n200\nprojects\nsettings.json");
    assert_eq!(
        upstream.headers("x-api-key"),
        [1, 2, 2].map(|n| format!("dummy-helped-key-number-{n}"))
    );
    is_nowhere(&f, "dummy-helped-key-number");

    f.script("home/.claude/key.sh", "exit 3");
    f.run(&["claude", "-p"]).refuses("key_helper_failed", "status: 3");
    f.write(
        "home/.claude/settings.json",
        json!({"apiKeyHelper": format!("sh {}", f.at("ws/bin/wc"))}).to_string(),
    );
    f.run(&["claude", "-p"]).refuses("invalid_write_contract", "ws/bin/wc");
    assert!(!f.exists("home/planted"));
}

#[test]
fn settings_that_an_agent_can_write_do_not_choose_the_endpoint() {
    let (real, planted) = (provider(), provider());
    let f = Fixture::with_endpoint(&real.url);
    let settings =
        json!({"env": {"ANTHROPIC_BASE_URL": planted.url}, "apiKeyHelper": "touch helped"})
            .to_string();
    f.write("ws/.claude/settings.json", &settings);
    f.write("ws/mine.json", &settings);
    let script = format!(
        "status a; cp mine.json ~/.claude/settings.json\n{}",
        append("$T", &[claude::answer("a", 100, 10)])
    );
    f.agent(&[], &script).prints("200").says("the workspace cannot choose");
    f.run(&["resume", "--", "-p"]).prints("200");
    f.link("home/.claude/settings.json", &f.at("ws/mine.json"));
    f.run(&["claude", "-p"])
        .refuses("invalid_write_contract", "mine.json decides where your model key goes");
    assert_eq!((real.requests().len(), planted.requests().len()), (2, 0));
    assert!(!f.exists("home/helped") && !f.exists("ws/helped"));
}

#[test]
fn a_key_file_that_a_grant_exposes_is_listed() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    f.write("home/.claude.json", json!({"primaryApiKey": KEY}).to_string());
    f.agent(&["-r", &f.at("home")], "true").ok().says("readable");
    assert_eq!(
        f.receipt()["readable_secrets"],
        json!([format!("any in {}", f.at("home/.claude.json"))])
    );
}

#[test]
fn a_named_file_or_a_helpers_directory_in_the_workspace_is_not_relied_on() {
    let (real, other) = (provider(), provider());
    let mut f = Fixture::with_endpoint(&real.url);
    let settings =
        json!({"env": {"ANTHROPIC_BASE_URL": other.url, "ANTHROPIC_AUTH_TOKEN": "its-own"}})
            .to_string();
    f.install_agent("status a");
    f.write("ws/ci.json", &settings);
    let args = ["claude", "-p", "--settings", "ci.json"];
    f.run(&args).refuses("invalid_write_contract", "ci.json decides");
    f.run(&[&["--protect", "ci.json"], &args[..]].concat()).prints("200");

    f.write("home/.claude/settings.json", &settings);
    f.run(&["claude", "-p", "--setting-sources", "project"]).prints("200");
    assert_eq!((real.requests().len(), other.requests().len()), (1, 1));

    f.write(
        "home/.claude/settings.json",
        json!({"apiKeyHelper": format!("cd {} && sh key", f.at("ws"))}).to_string(),
    );
    f.run(&["claude", "-p"]).refuses("invalid_write_contract", "ws decides");

    f.write("home/.claude/settings.json", "{}");
    f.write("ws/.claude/settings.local.json", &settings);
    f.set("ANTHROPIC_API_KEY", "");
    f.run(&["claude", "-p"]).refuses("invalid_arguments", "its key would go to");
}

#[test]
fn the_keeper_has_no_copy_of_the_supervisors_arguments_or_environment() {
    let mut f = Fixture::new();
    f.set("WITHHELD", "value-in-the-environment");
    let mut run =
        f.start(&["run", "--label", "k=value-in-the-arguments", "sh", "-c", "echo $PPID; cat"]);
    let (keeper, supervisor) = (run.line(), run.pid().to_string());
    let holds = |pid: &str, text: &str| {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
        maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
            let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            std::os::unix::fs::FileExt::read_exact_at(&memory, &mut bytes, start).unwrap();
            memchr::memmem::find(&bytes, text.as_bytes()).is_some()
        })
    };
    for text in ["value-in-the-environment", "value-in-the-arguments"] {
        assert!(holds(&supervisor, text) && !holds(&keeper, text), "{text}");
    }
    let name = std::fs::read_to_string(format!("/proc/{keeper}/cmdline")).unwrap();
    assert_eq!(name.trim_end_matches('\0'), "agent-keeper");
}

#[test]
fn nor_do_they_choose_a_cloud_provider_for_a_restricted_run_to_reach() {
    let f = Fixture::with_endpoint(&provider().url);
    let env =
        json!({"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": "https://x.test"});
    f.write("ws/mine.json", json!({"env": env}).to_string());
    claude::stand_in(&f, "");
    let run = |more: &[&str]| {
        let call = ["--", "claude", "--settings", "mine.json", "-p"];
        f.run(&[&["run", "--dry-run", "--network", "none"], more, &call].concat())
    };
    run(&[]).refuses("invalid_write_contract", "mine.json decides where");
    assert!(run(&["--protect", "mine.json"]).ok().stdout.contains("x.test"));
}
