//! What the real Claude Code and Codex send to their vendors, compared bare and confined.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use crate::real_clis::{CLAUDE, CODEX, completed};
use crate::real_interactive::converse;
use crate::support::model::{Model, script};
use crate::support::peer::{Identity, Peer, Request, reply};
use crate::support::pty::Pty;
use crate::support::{Fixture, OutputOf, Who};

pub const KEY: &str = "sk-ant-dummy-real-key-0123456789-abcdefghij";
const JSON: &str = "200 OK\r\ncontent-type: application/json";
/// Claude Code asks for these only where its endpoint's address is the vendor's.
const BARE_ONLY_BETAS: [&str; 2] =
    ["cyber-verification-status", "mid-conversation-system-clear-at"];

/// The scripted model at `hosts`, behind a proxy that leads nowhere else. `answer` has the other calls.
pub fn vendor(
    hosts: &[&str],
    answer: impl Fn(&Request) -> Option<Value> + Send + Sync + 'static,
) -> (Fixture, Model, Peer) {
    let (mut f, model) = Model::start(Who::Caller);
    let (identity, url) = (Identity::of_all(hosts, true), model.url.clone());
    let server = Peer::tls(&identity, move |request, out| match answer(request) {
        Some(body) => reply(out, JSON, body.to_string()),
        None if is_for_model(request) => request.relay(&url, out),
        None if !request.header("upgrade").is_empty() => reply(out, "426 Upgrade Required", ""),
        None => reply(out, "404 Not Found", "{}"),
    });
    let targets: Vec<_> = hosts.iter().map(|host| format!("{host}:443")).collect();
    let targets: Vec<_> = targets.iter().map(String::as_str).collect();
    f.set("HTTPS_PROXY", Peer::proxy_for_all(&targets, &server).url);
    f.write("ca.pem", identity.trust);
    f.set("NODE_EXTRA_CA_CERTS", f.at("ca.pem"));
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    for name in
        ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"]
    {
        f.env.retain(|(known, _)| known != name);
    }
    f.write("home/.codex/config.toml", "analytics.enabled = false\nfeatures.plugins = false\n");
    (f, model, server)
}

pub fn is_for_model(request: &Request) -> bool {
    let line = &request.line;
    line.starts_with("POST") && (line.contains("/v1/messages") || line.ends_with("/responses"))
}

/// What the first model request since `skip` asks for, less what differs from run to run.
fn shape(server: &Peer, skip: usize) -> BTreeSet<String> {
    let request = server.requests().into_iter().skip(skip).find(is_for_model).unwrap();
    let body = zstd::decode_all(&request.body[..]).unwrap_or(request.body.clone());
    let body: Value = serde_json::from_slice(&body).unwrap();
    let mut shape = BTreeSet::from([request.line.clone(), format!("model {}", body["model"])]);
    for (name, value) in &request.headers {
        let is_fixed = ["host", "authorization", "x-api-key"].contains(&name.as_str())
            || name.contains("account");
        shape.insert(if is_fixed { format!("{name}: {value}") } else { name.clone() });
    }
    // The gateway asks for no compression, and has connections of its own.
    shape.retain(|it| it != "accept-encoding" && it != "connection");
    // Codex names its installation only to its vendor's address.
    shape.remove("x-codex-installation-id");
    let betas = request.header("anthropic-beta").split(',');
    shape.extend(
        betas.filter(|it| !BARE_ONLY_BETAS.iter().any(|name| it.starts_with(name))).map(Into::into),
    );
    shape.extend(body.as_object().unwrap().keys().map(|key| format!("field {key}")));
    for tool in body["tools"].as_array().into_iter().flatten() {
        shape.extend(
            tool.as_object().unwrap().keys().map(|key| format!("tool {} {key}", tool["name"])),
        );
    }
    shape
}

#[track_caller]
fn assert_same(confined: &BTreeSet<String>, bare: &BTreeSet<String>) {
    let (lost, added) = (bare - confined, confined - bare);
    assert!(lost.is_empty() && added.is_empty(), "lost {lost:?}, added {added:?}");
}

pub fn anthropic(settings: Value) -> (Fixture, Model, Peer) {
    vendor(&["api.anthropic.com"], move |request| {
        let is_known =
            request.header("x-api-key") == KEY || request.header("authorization").ends_with(KEY);
        match request.line.as_str() {
            "GET /api/claude_code/settings" if is_known => {
                Some(json!({"uuid": "u", "checksum": "c", "settings": settings}))
            }
            "GET /api/claude_code/policy_limits" if is_known => Some(json!({"restrictions": {}})),
            _ => None,
        }
    })
}

#[test]
fn claude_keeps_its_organisations_settings_and_asks_for_what_it_does_bare() {
    let steps = script(
        json!([{"shell": "touch forbidden"}, {"shell": "echo $HTTPS_PROXY $https_proxy >proxy"}]),
    );
    for credential in ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "login"] {
        let (mut f, mut model, server) =
            anthropic(json!({"permissions": {"deny": ["Bash(touch:*)"]}}));
        f.set("ENABLE_PROMPT_CACHING_1H", "1");
        if credential == "login" {
            let login = json!({"accessToken": KEY, "refreshToken": "r", "expiresAt": 4_000_000_000_000u64,
                "scopes": ["user:inference", "user:profile"], "subscriptionType": "team"});
            f.write("home/.claude/.credentials.json", json!({"claudeAiOauth": login}).to_string());
        } else {
            f.set(credential, KEY);
        }
        for network in ["none", "external"] {
            let before = server.requests().len();
            CLAUDE.ask_with(&f, &["--network", network], &[&steps]).ok();
            completed(&f, &mut model);
            assert!(!f.exists("ws/forbidden"), "{credential} {network}");
            assert_eq!(f.denials(), Vec::<String>::new(), "{credential} {network}");
            if network == "none" {
                continue;
            }
            assert_eq!(f.read("ws/proxy"), f.host("echo $HTTPS_PROXY"));
            let checks_fast_mode = |skip| {
                let mut requests = server.requests().into_iter().skip(skip);
                let has_key =
                    |it: &Request| it.headers.iter().any(|(_, value)| value.ends_with(KEY));
                requests.any(|it| it.line.ends_with("penguin_mode") && has_key(&it))
            };
            assert_eq!(checks_fast_mode(before), credential != "CLAUDE_CODE_OAUTH_TOKEN");
            let (confined, before) = (shape(&server, before), server.requests().len());
            f.program(&["claude", "-p", "hello"]).output_of().ok();
            assert_same(&confined, &shape(&server, before));
            assert_eq!(checks_fast_mode(before), credential != "CLAUDE_CODE_OAUTH_TOKEN");
        }
    }
}

#[test]
fn claude_keeps_message_threads_fine_grained_streaming_and_tool_search() {
    let (mut f, mut model, server) = anthropic(json!({}));
    f.set("ANTHROPIC_API_KEY", KEY);
    // The vendor turns on the first two for an account. This variable and this flag stand in for it.
    f.set("CLAUDE_CODE_TETHER_LIVE", "1");
    f.write("home/.claude.json", r#"{"cachedGrowthBookFeatures": {"tengu_fgts": true}}"#);
    CLAUDE.ask(&f, &["RUN: true"]).ok();
    completed(&f, &mut model);
    let asked = server.requests().into_iter().filter(is_for_model);
    let bodies: Vec<Value> = asked.map(|it| serde_json::from_slice(&it.body).unwrap()).collect();
    let threads: Vec<_> = bodies.iter().map(|body| &body["thread"]["type"]).collect();
    assert_eq!(threads, ["create", "continue"]);
    let (confined, before) = (shape(&server, 0), server.requests().len());
    for field in ["eager_input_streaming", "defer_loading"] {
        assert!(confined.iter().any(|it| it.ends_with(field)), "{field} in {confined:?}");
    }
    f.program(&["claude", "-p", "hello"]).output_of().ok();
    assert_same(&confined, &shape(&server, before));
}

#[test]
fn claudes_tuning_variables_come_in_and_its_telemetrys_secrets_do_not() {
    let mut f = Fixture::with_endpoint(&Peer::saying("").url);
    let names = "ENABLE_TOOL_SEARCH ENABLE_PROMPT_CACHING_1H FORCE_PROMPT_CACHING_5M DO_NOT_TRACK \
        CLAUDE_AUTOCOMPACT_PCT_OVERRIDE OTEL_METRICS_EXPORTER CLOUD_ML_REGION VERTEX_REGION_CLAUDE";
    for name in names.split(' ').chain(["OTEL_EXPORTER_OTLP_HEADERS"]) {
        f.set(name, name);
    }
    // An endpoint of the user's own is not passed off as the vendor's.
    let absent = "OTEL_EXPORTER_OTLP_HEADERS _CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL";
    f.agent(&[], &format!("printenv {names} {absent} | xargs")).prints(names);
}

#[test]
fn only_the_listed_calls_to_the_vendor_get_the_key() {
    let (mut f, _model, server) = anthropic(json!({}));
    f.set("ANTHROPIC_API_KEY", KEY);
    let script = r#"for path in api/claude_code/settings v1/files; do
        curl -s -o /dev/null -w '%{http_code}\n' --cacert $NODE_EXTRA_CA_CERTS -H "x-api-key: $ANTHROPIC_API_KEY" \
            -x http://stockade:cli@$(echo $ANTHROPIC_BASE_URL | cut -d/ -f3) https://api.anthropic.com/$path; done"#;
    f.prepend_path(&f.at("bin"));
    f.agent(&["--network", "none"], script).prints("200\n403");
    f.agent(&["--network", "open"], script).prints("200\n404");
    let has_key: Vec<_> = server.headers("x-api-key").iter().map(|it| it == KEY).collect();
    assert_eq!(has_key, [true, true, false]);
}

#[test]
fn the_gateway_steps_aside_for_a_list_of_allowed_providers() {
    let settings = json!({"allowedProviders": ["anthropic"]});
    let (mut f, mut model, _server) = anthropic(settings.clone());
    f.set("ANTHROPIC_API_KEY", KEY);
    CLAUDE.ask(&f, &["hello"]).exits(1).says("managed settings allow");
    f.write("home/.claude/remote-settings.json", settings.to_string());
    CLAUDE.ask(&f, &["hello"]).ok().says("managed settings list the allowed providers");
    completed(&f, &mut model);
}

#[test]
fn web_fetch_reaches_an_allowed_host_in_a_restricted_run() {
    let (mut f, _model, server) = vendor(&["api.anthropic.com", "docs.example.test"], |_| None);
    f.set("ANTHROPIC_API_KEY", KEY);
    let fetch = json!({"tool": "WebFetch", "input": {"url": "https://docs.example.test/page", "prompt": "a"}});
    CLAUDE.ask_with(&f, &["--allow-host", "docs.example.test"], &[&script(json!([fetch]))]).ok();
    assert!(server.lines().contains(&"GET /page".into()), "{:?}", server.lines());
}

fn chatgpt(origin: &'static str, routing: &'static str) -> (Fixture, Model, Peer) {
    let (f, model, server) = vendor(&["chatgpt.com", "us.chatgpt.com"], move |request| {
        let account = json!({"id": "mine", "workspace_backend_origin": origin, "account_routing_override": routing});
        match request.line.strip_prefix("GET /backend-api/wham/")? {
            "accounts/check" => Some(json!({"accounts": [account], "default_account_id": "mine"})),
            "config/bundle" => Some(json!({})),
            _ => None,
        }
    });
    let account = json!({"chatgpt_account_id": "mine", "chatgpt_plan_type": "business", "chatgpt_user_id": "me"});
    let claims = json!({"exp": 4_000_000_000u64, "email": "a@example.test", "https://api.openai.com/auth": account});
    let token = format!("e30.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
    let tokens = json!({"id_token": token, "access_token": token, "refresh_token": "r", "account_id": "mine"});
    f.write(
        "home/.codex/auth.json",
        json!({"tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"}).to_string(),
    );
    (f, model, server)
}

#[test]
fn codex_stays_in_its_workspaces_region_and_asks_for_what_it_does_bare() {
    for (origin, routing) in [("https://us.chatgpt.com", "us"), ("NO_CONSTRAINT", "NO_CONSTRAINT")]
    {
        let (f, mut model, server) = chatgpt(origin, routing);
        CODEX.ask_with(&f, &["--network", "none"], &["hello"]).ok();
        let endpoints = completed(&f, &mut model)["gateway"]["endpoints"].to_string();
        assert_eq!(endpoints.contains("us.chatgpt.com"), routing == "us");
        assert!(server.lines().contains(&"GET /backend-api/wham/config/bundle".into()));
        let (confined, before) = (shape(&server, 0), server.requests().len());
        assert_eq!(confined.contains("x-openai-account-routing-override: us"), routing == "us");
        f.program(&["codex", "exec", "hello"]).output_of().ok();
        assert_same(&confined, &shape(&server, before));
    }
}

#[test]
fn codex_opens_at_its_prompt_in_any_region() {
    for (origin, routing) in [("https://us.chatgpt.com", "us"), ("NO_CONSTRAINT", "NO_CONSTRAINT")]
    {
        let (f, _model, _server) = chatgpt(origin, routing);
        let mut pty = Pty::shell(&f);
        pty.send("$S --unattended --network none codex\n");
        pty.expect("for shortcuts");
        converse(&f, &mut pty, "one");
    }
}

#[test]
fn no_request_goes_out_while_the_region_is_not_known() {
    let (f, _model, server) = chatgpt("http://us.chatgpt.com", "us");
    f.script(
        "first/codex",
        r#"curl -s -d '{}' -H 'chatgpt-account-id: mine' \
        -H "authorization: Bearer $(grep -o 'stockade-[0-9a-f]*' ~/.codex/auth.json)" \
        $(echo "$@" | grep -o 'http://[0-9.:]*/0')/responses"#,
    );
    let out = f.run(&[&f.at("first/codex"), "exec"]);
    assert!(out.stdout.contains("the region of your workspace is not known"), "{out:?}");
    assert_eq!(server.lines(), ["GET /backend-api/wham/accounts/check"]);
}

#[test]
fn codex_asks_azure_for_what_it_does_bare_and_compacts_there() {
    let (f, mut model, server) = vendor(&["mine.openai.azure.com"], |_| None);
    let provider = "model_provider = 'p'\nmodel_auto_compact_token_limit = 500\n\
        model_providers.p = {name = 'p', base_url = 'https://mine.openai.azure.com/openai/v1', env_key = 'SCRIPTED_KEY', stream_max_retries = 0}\n";
    f.write("home/.codex/config.toml", f.read("home/.codex/config.toml") + provider);
    let steps = |command: &str| script(json!([{"shell": command, "once": true}]));
    // Compacting by itself, Codex sends a prompt. Where the provider can, it sends an item of this kind.
    let compacts_there = |skip| {
        let mut requests = server.requests().into_iter().skip(skip);
        requests.any(|it| {
            it.line.ends_with("/compact")
                || String::from_utf8_lossy(&it.body).contains("compaction_trigger")
        })
    };
    CODEX.ask(&f, &[&steps("echo confined")]);
    model.agrees_with(&f.receipt());
    assert!(compacts_there(0));
    let (confined, before) = (shape(&server, 0), server.requests().len());
    f.program(&["codex", "exec", &steps("echo bare")]).output_of();
    assert!(compacts_there(before));
    assert_same(&confined, &shape(&server, before));
}
