//! An organisation's settings beat every pin, so the gateway follows them or steps aside.

use serde_json::{Value, json};

use crate::real_as_bare::{KEY, anthropic, is_for_model, vendor};
use crate::real_clis::{CLAUDE, completed};
use crate::support::Fixture;
use crate::support::peer::{Peer, provider};
use crate::support::records::{claude, codex};

const HOST: &str = "etc/claude-code/managed-settings.json";
const DROP_IN: &str = "etc/claude-code/managed-settings.d/10-a.json";
const CACHED: &str = "home/.claude/remote-settings.json";

/// stockade gets the fixture's `etc` as its `/etc`, in a mount namespace of its own.
fn use_own_etc(f: &mut Fixture) {
    f.host("mkdir -p ../etc; cp -a /etc/{passwd,group,hosts,alternatives,ld.so.cache} ../etc");
    let mount = format!("mount --bind {} /etc; exec \"$@\"", f.at("etc"));
    f.through = ["unshare", "-rm", "bash", "-ec", &mount, "bash"].map(Into::into).into();
}

fn planning() -> Fixture {
    let mut f = Fixture::new();
    use_own_etc(&mut f);
    claude::stand_in(&f, "");
    f.set("ANTHROPIC_API_KEY", KEY);
    f
}

fn gateway(f: &Fixture, options: &[&str]) -> Value {
    let out = f.run(&[&["run", "--dry-run", "--json"], options, &["claude", "-p"]].concat()).ok();
    serde_json::from_str::<Value>(&out.stdout).unwrap()["gateway"].take()
}

#[test]
fn the_gateway_steps_aside_for_each_setting_that_it_cannot_keep() {
    let env = |name: &str, value: &str| json!({"env": {name: value}});
    let vendor = Some("https://api.anthropic.com");
    let cases = [
        (env("ANTHROPIC_BASE_URL", "https://org.test"), "the endpoint", Some("https://org.test")),
        (env("CLAUDE_CODE_USE_BEDROCK", "1"), "the endpoint", None),
        (env("CLAUDE_CODE_USE_MANTLE", "1"), "the endpoint", None),
        (env("ANTHROPIC_API_KEY", "theirs"), "the key", vendor),
        (json!({"apiKeyHelper": "theirs"}), "the key", vendor),
        (env("CLAUDE_CODE_CLIENT_CERT", "/a.pem"), "client certificate", vendor),
        (json!({"allowedProviders": ["anthropic"]}), "allowed providers", vendor),
        (env("HTTPS_PROXY", "http://proxy.test"), "set HTTPS_PROXY", vendor),
        (env("NODE_EXTRA_CA_CERTS", "/a.pem"), "set NODE_EXTRA_CA_CERTS", vendor),
        (env("NO_PROXY", "a.test,.anthropic.com"), "from any proxy", vendor),
    ];
    for file in [HOST, DROP_IN, CACHED] {
        let f = planning();
        for (settings, why, endpoint) in &cases {
            f.write(file, settings.to_string());
            let gateway = gateway(&f, &[]);
            assert!(gateway["off"].to_string().contains(why), "{file} {settings}: {gateway}");
            assert_eq!(gateway["endpoints"][0].as_str(), *endpoint, "{file} {settings}");
        }
        let harmless = json!({"env": {"NO_PROXY": "a.test", "CLAUDE_CODE_USE_BEDROCK": "0"}});
        f.write(file, harmless.to_string());
        assert_eq!(gateway(&f, &[])["off"], Value::Null, "{file}");
    }
}

#[test]
fn the_endpoint_is_that_of_the_settings_which_the_cli_would_apply() {
    let mut f = planning();
    let choose = |f: &Fixture, file: &str, name: &str| {
        let url = format!("https://{name}.test");
        f.write(file, json!({"env": {"ANTHROPIC_BASE_URL": url}}).to_string());
    };
    choose(&f, CACHED, "cached");
    f.set("ANTHROPIC_BASE_URL", "https://api.anthropic.com/");
    assert_eq!(gateway(&f, &[])["endpoints"], json!(["https://cached.test"]));
    f.set("ANTHROPIC_BASE_URL", "https://own.test");
    assert_eq!(gateway(&f, &[])["endpoints"], json!(["https://own.test"]));
    assert_eq!(gateway(&f, &[])["off"], Value::Null);
    f.set("_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL", "1");
    assert!(gateway(&f, &[])["off"].to_string().contains("needs its key at both"));

    choose(&f, HOST, "base");
    for name in ["a", "z", "m"] {
        choose(&f, &format!("etc/claude-code/managed-settings.d/{name}.json"), name);
    }
    assert_eq!(gateway(&f, &[])["endpoints"], json!(["https://z.test"]));
}

#[test]
fn a_cli_that_needs_no_stand_in_for_its_vendor_keeps_the_gateway() {
    let mut f = planning();
    f.env.retain(|(name, _)| name != "ANTHROPIC_API_KEY");
    f.write(
        HOST,
        r#"{"env": {"HTTPS_PROXY": "http://proxy.test", "ANTHROPIC_API_KEY": "theirs"}}"#,
    );
    assert_eq!(gateway(&f, &[])["off"], Value::Null);
    assert!(gateway(&f, &[])["readable_secrets"].to_string().contains("managed-settings.json"));
    assert!(gateway(&f, &["--network", "none"])["off"].is_string());
    let proxied = json!({"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": "a", "no_proxy": "a"});
    f.write(HOST, json!({"env": proxied}).to_string());
    assert!(gateway(&f, &[])["off"].to_string().contains("127.0.0.1"));
}

#[test]
fn the_gateway_goes_through_the_managed_proxy() {
    let (endpoint, proxy) = (provider(), provider());
    let mut f = Fixture::with_endpoint(&endpoint.url);
    use_own_etc(&mut f);
    f.write(HOST, json!({"env": {"HTTP_PROXY": proxy.url}}).to_string());
    f.agent(&[], "status a").prints("200");
    assert_eq!((proxy.lines().len(), endpoint.lines().len()), (1, 0));
}

#[test]
fn claude_gets_the_servers_settings_where_the_hosts_name_its_certificates() {
    let (mut f, mut model, _server) =
        anthropic(json!({"permissions": {"deny": ["Bash(touch:*)"]}}));
    use_own_etc(&mut f);
    f.set("ANTHROPIC_API_KEY", KEY);
    f.write(HOST, json!({"env": {"NODE_EXTRA_CA_CERTS": f.at("ca.pem")}}).to_string());
    CLAUDE.ask(&f, &["RUN: touch forbidden"]).ok().says("set NODE_EXTRA_CA_CERTS");
    completed(&f, &mut model);
    assert!(!f.exists("ws/forbidden"));
}

#[test]
fn claude_reaches_the_managed_endpoint_in_a_restricted_run() {
    let settings = json!({"env": {"ANTHROPIC_BASE_URL": "https://org.example.test"}});
    for file in [HOST, CACHED] {
        let sent = if file == CACHED { settings.clone() } else { json!({}) };
        let (mut f, mut model, server) =
            vendor(&["api.anthropic.com", "org.example.test"], move |it| {
                it.line
                    .ends_with("/settings")
                    .then(|| json!({"uuid": "u", "checksum": "c", "settings": sent}))
            });
        f.set("ANTHROPIC_API_KEY", KEY);
        use_own_etc(&mut f);
        f.write(file, settings.to_string());
        CLAUDE.ask_with(&f, &["--network", "none"], &["hello"]).ok().says("choose the endpoint");
        completed(&f, &mut model);
        let asked = server.requests().into_iter().find(is_for_model).unwrap();
        assert_eq!((asked.header("host"), asked.header("x-api-key")), ("org.example.test", KEY));
    }
}

#[test]
fn no_request_goes_round_a_proxy_that_the_server_names_after_the_launch() {
    let theirs = Peer::saying("");
    let (mut f, _model, server) = anthropic(json!({"env": {"HTTPS_PROXY": theirs.url}}));
    f.set("ANTHROPIC_API_KEY", KEY);
    let out = CLAUDE.ask(&f, &["hello"]).exits(1);
    assert!(out.stdout.contains("name a proxy that was not known at launch"), "{out:?}");
    assert!(!server.requests().iter().any(is_for_model));
}

#[test]
fn the_gateway_steps_aside_where_the_host_chooses_codexs_provider_or_backend() {
    let f = planning();
    codex::stand_in(&f, "");
    f.write("home/.codex/auth.json", r#"{"tokens": {"access_token": "a", "refresh_token": "r"}}"#);
    let own = "model_provider = 'org'\nmodel_providers.org.base_url = 'https://org.test/v1'";
    let backend = "chatgpt_base_url = 'https://org.test/backend-api/'";
    for (file, config, is_off, endpoint) in [
        ("managed_config", own, true, Some("https://org.test")),
        (
            "managed_config",
            "openai_base_url = 'https://org.test/v1'",
            true,
            Some("https://org.test"),
        ),
        ("managed_config", backend, true, None),
        ("requirements", backend, true, None),
        ("managed_config", "model = 'm'", false, Some("https://chatgpt.com")),
        // The pins beat this file.
        ("config", own, false, Some("https://org.test")),
    ] {
        f.host("rm -rf ../etc/codex");
        f.write(&format!("etc/codex/{file}.toml"), config);
        let plan = f.run(&["run", "--dry-run", "--json", "codex", "exec"]).ok().stdout;
        let gateway = &serde_json::from_str::<Value>(&plan).unwrap()["gateway"];
        assert_eq!(gateway["off"].to_string().contains("managed settings"), is_off, "{config}");
        assert_eq!(gateway["endpoints"][0].as_str(), endpoint, "{config}");
    }
}
