//! The model's endpoint is the one that the CLI would use, or else it is left to the CLI.
//! Every run here is a dry one, so no endpoint is contacted.

use serde_json::{Value, json};

use crate::support::Fixture;
use crate::support::records::{claude, codex};

fn with_clis() -> Fixture {
    let f = Fixture::new();
    claude::stand_in(&f, "");
    codex::stand_in(&f, "");
    f
}

/// The plan of a run in a restricted network, where the endpoint is also an allowed host.
fn plan(f: &Fixture, call: &[&str]) -> Value {
    let run = ["run", "--dry-run", "--json", "--network", "allowlist", "--"];
    serde_json::from_str(&f.run(&[&run, call].concat()).ok().stdout).unwrap()
}

#[track_caller]
fn assert_left_to_the_cli(plan: &Value, case: &str) {
    assert_eq!(plan["gateway"]["endpoints"], json!([]), "{case}");
    assert!(plan["gateway"]["off"].is_string(), "{case}");
    assert!(!plan["argv"].to_string().contains("127.0.0.1"), "{case}");
    assert!(plan["warnings"].to_string().contains("--allow-host"), "{case}");
}

#[test]
fn a_codex_provider_without_a_base_url_is_not_taken_for_openai() {
    let f = with_clis();
    for (provider, table) in [
        ("gcp", "project_id = 'p'"),
        ("gcp", "location = 'us-east5'\nhttp_headers.x = 'y'"),
        ("amazon-bedrock-runtime", "http_headers.x = 'y'"),
        ("built-in-next-year", "region = 'r'"),
    ] {
        let config =
            format!("model_provider = '{provider}'\n[model_providers.{provider}]\n{table}");
        f.write("home/.codex/config.toml", &config);
        let plan = plan(&f, &["codex", "exec", "x"]);
        assert_left_to_the_cli(&plan, &config);
        assert_eq!(plan["allow_hosts"], json!([]));
    }
}

#[test]
fn a_named_codex_endpoint_is_behind_the_gateway_unless_its_requests_are_signed() {
    let f = with_clis();
    for (provider, is_off) in [("own", false), ("gcp", false), ("amazon-bedrock-runtime", true)] {
        let table = format!("model_providers.{provider}.base_url = 'https://m.test/v1'");
        f.write("home/.codex/config.toml", format!("model_provider = '{provider}'\n{table}"));
        let gateway = &plan(&f, &["codex", "exec", "x"])["gateway"];
        assert_eq!(gateway["endpoints"], json!(["https://m.test"]), "{provider}");
        assert_eq!(gateway["off"].is_string(), is_off, "{provider}");
    }
}

#[test]
fn a_codex_sign_in_that_chooses_its_own_endpoint_is_not_taken_for_a_key() {
    let f = with_clis();
    let call = ["codex", "exec", "x"];
    f.write("home/.codex/auth.json", r#"{"auth_mode": "apikey", "OPENAI_API_KEY": "dummy"}"#);
    assert_eq!(plan(&f, &call)["gateway"]["endpoints"], json!(["https://api.openai.com"]));
    for mode in ["agentIdentity", "personalAccessToken", "bedrockApiKey"] {
        f.write("home/.codex/auth.json", json!({"auth_mode": mode}).to_string());
        assert_left_to_the_cli(&plan(&f, &call), mode);
    }
    f.write("home/.codex/auth.json", r#"{"tokens": {"access_token": "a", "refresh_token": "r"}}"#);
    assert_eq!(plan(&f, &call)["gateway"]["endpoints"], json!(["https://chatgpt.com"]));
    f.write("home/.codex/config.toml", "chatgpt_base_url = 'https://gov.test/backend-api/'");
    assert_left_to_the_cli(&plan(&f, &call), "chatgpt_base_url");
}

#[test]
fn each_of_claudes_cloud_providers_has_its_own_endpoint_or_none() {
    let cases = [
        ("CLAUDE_CODE_USE_VERTEX=1 CLOUD_ML_REGION=global", "aiplatform.googleapis.com"),
        ("CLAUDE_CODE_USE_VERTEX=1 CLOUD_ML_REGION=us", "aiplatform.us.rep.googleapis.com"),
        ("CLAUDE_CODE_USE_VERTEX=1 CLOUD_ML_REGION=eu", "aiplatform.eu.rep.googleapis.com"),
        (
            "CLAUDE_CODE_USE_VERTEX=1 CLOUD_ML_REGION=asia-east1",
            "asia-east1-aiplatform.googleapis.com",
        ),
        ("CLAUDE_CODE_USE_VERTEX=1", ""),
        (
            "CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=eu-west-1",
            "bedrock-runtime.eu-west-1.amazonaws.com",
        ),
        ("CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=eu-west-1 AWS_ENDPOINT_URL=https://a.test", ""),
        ("CLAUDE_CODE_USE_MANTLE=1 ANTHROPIC_BEDROCK_MANTLE_BASE_URL=https://m.test", "m.test"),
        ("CLAUDE_CODE_USE_MANTLE=1 ANTHROPIC_FOUNDRY_RESOURCE=other", ""),
        ("CLAUDE_CODE_USE_FOUNDRY=1 ANTHROPIC_VERTEX_BASE_URL=https://other.test", ""),
        ("CLAUDE_CODE_USE_ANTHROPIC_AWS=0 CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD=1", ""),
        ("CLAUDE_CODE_USE_ANTHROPIC_AWS=0 CLAUDE_CODE_USE_ANTHROPIC_NEXT_YEAR=1", ""),
        ("CLAUDE_CODE_CUSTOM_OAUTH_URL=https://sign-in.test", ""),
        ("ANTHROPIC_PROFILE=work", ""),
    ];
    for (variables, host) in cases {
        let mut f = with_clis();
        for (name, value) in variables.split(' ').map(|it| it.split_once('=').unwrap()) {
            f.set(name, value);
        }
        let plan = plan(&f, &["claude", "-p"]);
        if host.is_empty() {
            assert_eq!(plan["gateway"]["endpoints"], json!([]), "{variables}");
            assert_eq!(plan["allow_hosts"], json!([]), "{variables}");
        } else {
            assert_eq!(plan["gateway"]["endpoints"], json!([format!("https://{host}")]));
        }
        assert!(plan["gateway"]["off"].is_string(), "{variables}");
    }
}

#[test]
fn the_variables_that_a_cli_derives_its_endpoint_from_reach_it() {
    let mut f = Fixture::new();
    f.set("CLOUD_ML_REGION", "eu");
    f.set("GOOGLE_CLOUD_LOCATION", "us");
    f.set("CODEX_OSS_BASE_URL", "http://127.0.0.1:9");
    claude::stand_in(&f, "echo $CLOUD_ML_REGION");
    codex::stand_in(&f, "echo $GOOGLE_CLOUD_LOCATION $CODEX_OSS_BASE_URL");
    f.run(&["claude", "-p"]).prints("eu");
    f.run(&["codex", "exec", "--oss"]).prints("us http://127.0.0.1:9");
}

#[test]
fn a_provider_that_the_workspace_chooses_is_not_dropped_in_silence() {
    let f = with_clis();
    f.write("ws/.claude/settings.json", r#"{"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}"#);
    let warnings = plan(&f, &["claude", "-p"])["warnings"].to_string();
    assert!(warnings.contains("CLAUDE_CODE_USE_BEDROCK in .claude/settings.json is ignored"));
}

#[test]
fn settings_that_do_not_parse_do_not_stand_for_the_default_endpoint() {
    let mut f = with_clis();
    f.write("home/.codex/config.toml", "model_provider = 'own'\n[model_providers.own\n");
    f.run(&["--dry-run", "codex", "exec"])
        .refuses("invalid_arguments", "config.toml does not parse");

    // Claude Code reads this file, although it is not UTF-8.
    let settings = b"{\"x\": \"\xe9\", \"env\": {\"ANTHROPIC_BASE_URL\": \"https://own.test\"}}";
    f.write("home/.claude/settings.json", settings);
    let call = ["--dry-run", "claude", "-p"];
    f.run(&call).refuses("invalid_arguments", "settings.json does not parse");
    f.run(&[&["--gateway", "off"], &call[..]].concat()).ok();

    f.write("home/.claude/settings.json", r#"{"model": "m",}"#);
    assert_eq!(plan(&f, &call[1..])["gateway"]["endpoints"], json!(["https://api.anthropic.com"]));
    f.write("home/.claude/settings.json", settings);
    f.set("ANTHROPIC_BASE_URL", "https://named.test");
    assert_eq!(plan(&f, &call[1..])["gateway"]["endpoints"], json!(["https://named.test"]));
}
