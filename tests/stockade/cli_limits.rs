//! The limits that the user gave a CLI's own sandbox hold under stockade's.

use serde_json::{Value, json};

use crate::real_clis::completed;
use crate::support::model::{Model, script};
use crate::support::peer::Peer;
use crate::support::{Fixture, Who, text};

const USER_SETTINGS: &str = "home/.claude/settings.json";
const PROJECT_SETTINGS: &str = "ws/.claude/settings.json";
const USER_CONFIG: &str = "home/.codex/config.toml";
const PROJECT_CONFIG: &str = "ws/.codex/config.toml";
const CLAUDE: [&str; 3] = ["claude", "-p", "hello"];
const CODEX: [&str; 3] = ["codex", "exec", "hello"];

/// Its CLIs are never started.
fn planning() -> Fixture {
    let f = Fixture::new();
    f.script("bin/claude", "");
    f.script("bin/codex", "");
    f
}

fn sandbox(mut limits: Value) -> String {
    limits["enabled"] = true.into();
    json!({"sandbox": limits}).to_string()
}

fn allowing(hosts: &[&str]) -> String {
    sandbox(json!({"network": {"allowedDomains": hosts}}))
}

fn plan(f: &Fixture, args: &[&str]) -> Value {
    let out = f.run(&[&["run", "--dry-run", "--json"], args].concat()).ok();
    serde_json::from_str::<Value>(&out.stdout).unwrap()
}

/// The planned mode and hosts.
fn network(f: &Fixture, args: &[&str]) -> String {
    let plan = plan(f, args);
    let hosts = plan["allow_hosts"].as_array().unwrap().iter();
    [&plan["network"]].into_iter().chain(hosts).map(text).collect::<Vec<_>>().join(" ")
}

/// The planned paths of this kind that come from the CLI's sandbox, relative to the fixture.
fn carried(f: &Fixture, args: &[&str], kind: &str) -> Vec<String> {
    let plan = plan(f, args);
    let rules = plan[kind].as_array().into_iter().flatten();
    let rules = rules.filter(|rule| rule["source"] == "cli_sandbox");
    rules.map(|rule| text(&rule["path"]).replace(&f.at(""), "")).collect()
}

/// A command that writes to `out` whether each of these worked.
fn trying(commands: &[&str]) -> String {
    let attempt = |it: &&str| format!("({it}) >/dev/null 2>&1 && echo works || echo fails;");
    format!("{{ {} }} >out", commands.iter().map(attempt).collect::<String>())
}

fn fetch(peer: &Peer) -> String {
    format!("curl -sf http://{}", peer.address)
}

#[test]
fn real_claude_keeps_its_domains_and_its_denied_paths() {
    let (allowed, other) = (Peer::saying("yes"), Peer::saying("no"));
    let (f, mut model) = Model::start(Who::User);
    f.write("ws/.env", "the-hidden-content");
    f.write("ws/locked", "before");
    let limits = json!({
        "network": {"allowedDomains": [allowed.address]},
        "filesystem": {"denyRead": ["./.env"], "denyWrite": ["./locked"]},
    });
    f.write(USER_SETTINGS, sandbox(limits));
    let attempts =
        [&fetch(&allowed), &fetch(&other), "cat locked", "cat .env", ": >new", ": >locked"];
    let read = json!({"tool": "Read", "input": {"file_path": f.at("ws/.env")}});
    let steps = script(json!([{"shell": trying(&attempts)}, read]));
    f.run(&["--unattended", "claude", "-p", &steps]).ok();
    let receipt = completed(&f, &mut model);
    assert_eq!(f.read("ws/out"), "works\nfails\n".repeat(3));
    assert_eq!((allowed.requests().len(), other.requests().len()), (1, 0));
    assert_eq!(receipt["network"]["mode"], "allowlist");
    f.assert_no_file_holds("state", "the-hidden-content");
}

#[test]
fn real_codex_has_no_network_unless_the_user_says_so() {
    let peer = Peer::saying("yes");
    let (f, mut model) = Model::start(Who::User);
    let prompt = format!("RUN: {}", trying(&[": >new", &fetch(&peer)]));
    let call = ["codex", "exec", "-s", "workspace-write", &prompt];
    f.run(&call).ok();
    assert_eq!(completed(&f, &mut model)["network"]["mode"], "none");
    assert_eq!(f.read("ws/out"), "works\nfails\n");
    assert_eq!(f.denials(), [format!("network {} 1", peer.address)]);

    f.run(&[&["--network", "open"], &call[..]].concat()).ok();
    assert_eq!(f.read("ws/out"), "works\nworks\n");
}

#[test]
fn real_codex_keeps_its_permission_profile_and_its_mcp_server() {
    let server = Peer::saying("no protocol");
    let (f, mut model) = Model::start(Who::User);
    f.write("ws/app/key.pem", "the-hidden-content");
    f.write("ws/docs/page", "before");
    let config = format!(
        "default_permissions = 'mine'\n{}\n[mcp_servers.mine]\nurl = 'http://{}/mcp?a=b'\n\
         [permissions.mine]\nextends = ':workspace'\n\
         filesystem.':workspace_roots' = {{ '**/*.pem' = 'deny', docs = 'read' }}\n",
        f.read(USER_CONFIG),
        server.address
    );
    f.write(USER_CONFIG, config);
    let attempts = ["cat docs/page", "cat app/key.pem", ": >app/new", ": >docs/page"];
    f.run(&["codex", "exec", &format!("RUN: {}", trying(&attempts))]).ok();
    let receipt = completed(&f, &mut model);
    assert_eq!(f.read("ws/out"), "works\nfails\n".repeat(2));
    assert_eq!(receipt["network"]["allowed_hosts"], json!([server.address]));
    assert!(!server.requests().is_empty());
}

#[test]
fn codex_gets_the_network_from_the_user_and_not_from_the_workspace() {
    const ACCESS: &str = "sandbox_workspace_write.network_access=true";
    const NO_ACCESS: &str = "sandbox_workspace_write.network_access=false";
    const FULL: &str = "sandbox_mode='danger-full-access'";
    const PROFILE: &str = "default_permissions='p'\n[permissions.base]\nextends=':workspace'\n\
        network={enabled=true,domains={'**.a.test'='allow'}}\n[permissions.p]\nextends='base'";
    let f = planning();
    let default = network(&f, &["true"]);
    for (user, project, options, args, expected) in [
        ("", "", &[][..], &[][..], "none"),
        ("", "", &["--unattended"], &[], &default),
        ("", "", &["--network", "open"], &[], "open"),
        ("", "", &["--allow-host", "b.test"], &[], "allowlist b.test"),
        ("", "", &["--enforcement", "none"], &[], &network(&f, &["--enforcement", "none", "true"])),
        ("", "", &[], &["--yolo"], &default),
        ("", "", &[], &["-s", "danger-full-access"], &default),
        ("", "", &[], &["-c", ACCESS], &default),
        (ACCESS, "", &[], &[], &default),
        (ACCESS, "", &[], &["-s", "read-only"], "none"),
        (ACCESS, "", &[], &["--ignore-user-config"], "none"),
        (NO_ACCESS, "", &["--unattended"], &[], "none"),
        (FULL, "", &[], &[], &default),
        (FULL, "", &[], &["-s", "workspace-write"], "none"),
        (PROFILE, "", &["--unattended"], &[], "allowlist a.test *.a.test"),
        ("", ACCESS, &[], &[], "none"),
        ("", FULL, &[], &[], "none"),
        ("", PROFILE, &[], &[], "none"),
        ("", "mcp_servers.x.url='https://b.test'", &[], &[], "none"),
        (ACCESS, NO_ACCESS, &[], &[], "none"),
        (FULL, "sandbox_mode='workspace-write'", &[], &[], "none"),
    ] {
        f.write(USER_CONFIG, user);
        f.write(PROJECT_CONFIG, project);
        let planned = network(&f, &[options, &CODEX, args].concat());
        assert_eq!(planned, expected, "{user:?} {project:?} {options:?} {args:?}");
    }
}

#[test]
fn claude_gets_its_hosts_from_the_user_and_fewer_from_the_workspace() {
    let f = planning();
    let default = network(&f, &["true"]);
    let (on, off) = (sandbox(json!({})), json!({"sandbox": {"enabled": false}}).to_string());
    let two = allowing(&["a.test", "*.b.test"]);
    let denying = sandbox(json!({"network": {"deniedDomains": ["a.test"]}}));
    let by_rule = json!({"sandbox": {"enabled": true}, "permissions": {"allow": ["WebFetch(domain:a.test)", "Bash"]}});
    let servers = json!({"mcpServers": {"x": {"url": "https://mcp.test/x"}}}).to_string();
    for (user, project, args, expected) in [
        ("{}", "{}", &[][..], default.as_str()),
        (&two.replace("true", "false"), "{}", &[], &default),
        (&on, "{}", &[], "none"),
        (&on, "{}", &["--dangerously-skip-permissions"], &default),
        (&two, "{}", &["--dangerously-skip-permissions"], "allowlist a.test *.b.test"),
        (&two, "{}", &["--settings", &off], &default),
        ("{}", "{}", &["--settings", &two], "allowlist a.test *.b.test"),
        (&by_rule.to_string(), "{}", &[], "allowlist a.test"),
        (&on, "{}", &["--mcp-config", &servers], "allowlist mcp.test:443"),
        (&two, &off, &[], "allowlist a.test *.b.test"),
        (&two, &allowing(&["c.test"]), &[], "allowlist a.test *.b.test"),
        (&two, &denying, &[], "allowlist *.b.test"),
        ("{}", &allowing(&["c.test", "127.0.0.1"]), &[], "allowlist c.test"),
    ] {
        f.write(USER_SETTINGS, user);
        f.write(PROJECT_SETTINGS, project);
        assert_eq!(network(&f, &[&CLAUDE, args].concat()), expected, "{user} {project} {args:?}");
    }

    f.write("home/.claude.json", &servers);
    f.write("ws/.mcp.json", servers.replace("mcp.test", "planted.test"));
    let args = [&CLAUDE[..], &["--mcp-config", ".mcp.json"]].concat();
    assert_eq!(network(&f, &args), "allowlist c.test mcp.test:443");
    assert!(plan(&f, &CLAUDE)["warnings"].to_string().contains("cannot widen the network"));
}

#[test]
fn claudes_paths_mean_what_they_mean_to_it() {
    let f = planning();
    for name in ["ws/a.pem", "ws/app/b.pem", "ws/app/c.txt"] {
        f.write(name, "content");
    }
    let absolute = format!("Read(/{})", f.at("outside"));
    let rules = ["Read(./.env)", "Read(/keys/**)", "Read(~/.aws/**)", &absolute, "Edit(lock)"];
    let mut settings = json!({"permissions": {"deny": rules}});
    f.write(USER_SETTINGS, settings.to_string());
    assert_eq!(carried(&f, &CLAUDE, "hidden"), [""; 0]);

    settings["sandbox"] = json!({"enabled": true});
    f.write(USER_SETTINGS, settings.to_string());
    let limits =
        json!({"filesystem": {"denyRead": ["**/*.pem"], "allowRead": ["./.env", "~/.aws/a"]}});
    f.write(PROJECT_SETTINGS, sandbox(limits));
    assert_eq!(
        carried(&f, &CLAUDE, "hidden"),
        ["home/.aws", "home/.claude/keys", "outside", "ws/.env", "ws/a.pem", "ws/app/b.pem"]
    );
    assert_eq!(carried(&f, &CLAUDE, "protected"), ["ws/lock"]);
}

#[test]
fn a_wide_denial_leaves_its_exceptions() {
    let f = planning();
    f.write("outside/file", "content");
    f.write("ws/docs/page", "content");
    f.script(
        "bin/codex",
        &trying(&["cat docs/page", "cat ../outside/file", ": >docs/new", ": >new"])
            .replace(">out", ">docs/out"),
    );
    let profile = |more: &str| {
        format!(
            "default_permissions='p'\n[permissions.p.filesystem]\n':root'='deny'\n':minimal'='read'\n\
             ':workspace_roots'={{'.'='read',docs='write'}}\n{more}"
        )
    };
    let call = [&["-r", "../outside"], &CODEX[..]].concat();
    f.write(USER_CONFIG, profile(""));
    f.run(&call).refuses("enforcement_unavailable", "the CLI itself needs");
    f.write(USER_CONFIG, profile(&format!("'~/.codex'='read'\n'{}'='read'", f.at("bin"))));
    f.run(&call).ok();
    assert_eq!(f.read("ws/docs/out"), "works\nfails\n".repeat(2));
}

#[test]
fn a_limit_that_cannot_be_carried_refuses_the_launch() {
    let mut f = planning();
    f.set("ANTHROPIC_OTHER", "value");
    let hole = json!({"allowedDomains": ["*.a.test"], "deniedDomains": ["b.a.test"]});
    for (settings, detail, is_on_network) in [
        (sandbox(json!({"network": hole})), "deny b.a.test", true),
        (sandbox(json!({"network": {"httpProxyPort": 1}})), "httpProxyPort", true),
        (allowing(&["a.*.test"]), "a.*.test", true),
        (sandbox(json!({"filesystem": {"denyRead": ["~/"]}})), "settings.json", false),
        (sandbox(json!({"filesystem": {"denyRead": ["*[a"]}})), "not understood", false),
        (
            sandbox(json!({"credentials": {"envVars": [{"name": "ANTHROPIC_OTHER"}]}})),
            "$ANTHROPIC_OTHER",
            false,
        ),
        (r#"{"sandbox": {"enabled": true},}"#.into(), "does not parse", false),
    ] {
        f.write(USER_SETTINGS, settings);
        f.run(&CLAUDE).refuses("enforcement_unavailable", detail);
        let with_own = f.run(&[&["--dry-run", "--network", "none"], &CLAUDE[..]].concat());
        with_own.exits(if is_on_network { 0 } else { 125 });
    }
    let landlock = [&["--enforcement", "landlock"], &CODEX[..]].concat();
    f.run(&landlock)
        .refuses("enforcement_unavailable", "the CLI's own sandbox limits its commands' network")
        .says("Add `--network open`");
    f.run(&[&["--network", "open"], &landlock[..]].concat()).ok();
}

#[test]
fn the_hosts_requirements_for_codex_are_carried_or_refuse_the_launch() {
    const REQUIREMENTS: &str = "etc/requirements.toml";
    let f = planning();
    // The same contract, with the host's files where a test may write them.
    let contract = f.run(&["harness", "show", "codex"]).ok().stdout;
    f.write("codex.toml", contract.replace("/etc/codex", &f.at("etc")));
    let call = [&["--harness", "../codex.toml", "--unattended"], &CODEX[..]].concat();
    let default = network(&f, &["true"]);
    for (requirements, expected) in [
        ("allowed_sandbox_modes = ['read-only', 'danger-full-access']", &*default),
        (
            "experimental_network = {enabled = true, allowed_domains = ['a.test']}",
            "allowlist a.test",
        ),
        (
            "experimental_network.domains = {'a.test' = 'allow', 'b.test' = 'deny'}",
            "allowlist a.test",
        ),
    ] {
        f.write(REQUIREMENTS, requirements);
        assert_eq!(network(&f, &call), expected, "{requirements}");
    }
    let profile = "default_permissions = 'p'
        allowed_permission_profiles = {p = true, ':danger-full-access' = true}
        permissions.p = {extends = ':workspace', filesystem.':workspace_roots'.secret = 'deny'}";
    f.write(REQUIREMENTS, profile);
    assert_eq!(carried(&f, &call, "hidden"), ["ws/secret"]);

    for (file, content, setting) in [
        (REQUIREMENTS, "allowed_sandbox_modes = ['read-only']", "allowed_sandbox_modes"),
        (REQUIREMENTS, &profile.replace("access' = true", "access' = false"), "allowed_permission"),
        (REQUIREMENTS, "permissions.filesystem.deny_read = ['/a']", "deny_read"),
        ("etc/managed_config.toml", "sandbox_mode = 'workspace-write'", "sandbox_mode"),
    ] {
        f.write(file, content);
        f.run(&call).refuses("enforcement_unavailable", setting);
        f.run(&[&call[..], &["--yolo"]].concat()).refuses("enforcement_unavailable", setting);
        f.run(&[&["--enforcement", "none"], &call[..]].concat()).ok();
        f.write(file, "");
    }
}
