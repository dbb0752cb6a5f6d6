//! The gateway in front of the providers in a settings file, beside those that have no route.

use serde_json::{Value, json};

use crate::support::peer::{KEY, Peer, provider};
use crate::support::records::append;
use crate::support::{Fixture, files_in, text};

const MODELS: &str = "home/.pi/agent/models.json";

fn entry(upstream: &Peer, key: &str) -> Value {
    json!({"baseUrl": upstream.url, "api": "anthropic-messages", "apiKey": key})
}

/// Installs a `pi` that records these responses. `of P FIELD` prints a provider's setting, and
/// `ask P ID` sends it a request.
fn install_pi(f: &Fixture, script: &str, responses: &[(&str, u64)]) {
    let start = r#"while [ $# -gt 0 ]; do [ $1 = --session-id ] && id=$2; shift; done
        T=~/.pi/agent/sessions/t_$id.jsonl
        echo "{\"type\":\"session\",\"version\":3,\"id\":\"$id\"}" >$T
        of() { python3 -c "import json; print(json.load(open('$HOME/.pi/agent/models.json'))['providers']['$1']['$2'])"; }
        ask() { curl -so /dev/null -H "x-api-key: $(of $1 apiKey)" -d $2 $(of $1 baseUrl)/v1/messages; }"#;
    let record = |(id, input): &(&str, u64)| {
        let usage = json!({"input": input, "output": 10, "cacheRead": 0, "cacheWrite": 0});
        let message = json!({"role": "assistant", "model": "model-a", "responseId": id, "usage": usage, "stopReason": "stop", "content": []});
        json!({"type": "message", "id": format!("{id}-{input}"), "message": message})
    };
    let records: Vec<_> = responses.iter().map(record).collect();
    f.script("bin/pi", &format!("{start}\n{script}\n{}", append("$T", &records)));
}

#[test]
fn each_provider_gets_its_own_key_and_the_rest_keep_theirs() {
    let (a, b) = (provider(), provider());
    let mut f = Fixture::new();
    f.set("B_KEY", "dummy-named-key");
    let mut other_protocol = entry(&a, KEY);
    other_protocol["api"] = json!("bedrock-converse-stream");
    let providers = json!({"a": entry(&a, "dummy-literal-key"), "b.1": entry(&b, "${B_KEY}"), "c": entry(&b, "!cat key"),
        "d": other_protocol, "e": entry(&a, KEY), "f": entry(&a, "$OPENAI_API_KEY")});
    f.write(MODELS, json!({"providers": providers}).to_string());
    let script = "ask a a; ask b.1 b; env | cat - ~/.pi/agent/models.json | grep -c 'dummy-[ln]'
        of c apiKey; of d apiKey; of d baseUrl; of f apiKey; echo $OPENAI_API_KEY";
    install_pi(&f, script, &[("a", 100), ("b", 100)]);
    f.run(&["--env", &format!("OPENAI_API_KEY={KEY}"), "pi", "-p"])
        .ok()
        .prints(&format!("0\n!cat key\n{KEY}\n{}\n$OPENAI_API_KEY\n{KEY}", a.url));
    assert_eq!(
        [a.headers("x-api-key"), b.headers("x-api-key")],
        [["dummy-literal-key"], ["dummy-named-key"]]
    );
    let receipt = f.receipt();
    let in_file = |name| format!("providers.{name}.apiKey in ~/.pi/agent/models.json");
    assert_eq!(
        receipt["readable_secrets"],
        json!(["$OPENAI_API_KEY", in_file("c"), in_file("d"), in_file("f")])
    );
    assert_eq!([&receipt["gateway"]["status"], &receipt["usage"]["accuracy"]], ["used", "exact"]);
    f.assert_no_file_holds("state", "dummy-");
}

#[test]
fn a_key_in_the_arguments_is_listed_and_not_stored() {
    let f = Fixture::new();
    install_pi(&f, "", &[("a", 100)]);
    f.run(&["pi", "-p", "--api-key", KEY]).ok();
    assert_eq!(f.receipt()["readable_secrets"], json!(["--api-key in the arguments"]));
    f.assert_no_file_holds("state", KEY);
}

#[test]
fn a_response_from_a_provider_with_no_route_is_counted_and_is_no_alteration() {
    let upstream = provider();
    let f = Fixture::new();
    f.write(MODELS, json!({"providers": {"a": entry(&upstream, KEY)}}).to_string());
    for [routed, direct] in [["a", "direct"], ["", ""]] {
        install_pi(&f, "ask a a", &[(routed, 100), (direct, 500)]);
        f.run(&["pi", "-p"]).ok();
        let receipt = f.receipt();
        assert_eq!(receipt["usage"]["input"], 600);
        assert_eq!(
            [&receipt["evidence"]["status"], &receipt["usage"]["accuracy"]],
            ["complete", "lower_bound"]
        );
        assert!(text(&receipt["gateway"]["reason"]).contains("no route"));
        f.run(&["--max-tokens", "300", "pi", "-p"]).exits(124);
    }
}

#[test]
fn a_file_that_does_not_parse_is_left_whole_and_the_receipt_says_so() {
    let f = Fixture::new();
    let models = format!("mine\n{}", json!({"providers": {"a": entry(&provider(), KEY)}}));
    f.write(MODELS, &models);
    install_pi(&f, "cat ~/.pi/agent/models.json", &[("a", 100)]);
    f.run(&["pi", "-p"]).ok().prints(&models);
    let receipt = f.receipt();
    assert_eq!(receipt["gateway"]["reason"], "~/.pi/agent/models.json does not parse");
    assert_eq!(
        receipt["readable_secrets"],
        json!(["any in ~/.pi/agent/models.json, which does not parse"])
    );
    assert!(
        files_in(text(&receipt["paths"]["home"])).iter().all(|file| file.ends_with(".jsonl")
            || file.ends_with("notes.js")
            || file == ".profile")
    );
}

#[test]
fn every_contracts_own_example_is_routed_and_keeps_its_key_outside() {
    for name in ["gemini", "kimi", "pi", "opencode", "opencode2", "droid", "hermes", "openclaw"] {
        let mut f = Fixture::new();
        let verify = f.json(&["harness", "show", name])["verify"].take();
        let fill =
            |it: &Value| text(it).replace("{url}", "http://127.0.0.1:9").replace("{key}", KEY);
        let mut script = "env".to_owned();
        for (file, content) in verify["files"].as_object().unwrap() {
            f.write(&format!("home/{file}"), fill(content));
            script += &format!("; cat ~/{file}");
        }
        verify["env"]
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| f.set(name, fill(value)));
        f.script(&format!("bin/{name}"), &script);
        let seen = f.run(&[name]).stdout;
        assert!(
            seen.contains("stockade-") && !seen.contains(KEY) && !seen.contains("127.0.0.1:9/"),
            "{seen}"
        );
        assert_eq!(f.receipt()["gateway"]["endpoints"], json!(["http://127.0.0.1:9"]), "{name}");
        assert!(f.run(&["--gateway", "off", name]).stdout.contains(KEY));
        assert_eq!(f.receipt()["gateway"]["status"], "off");
    }
}

#[test]
fn a_login_that_will_not_be_refreshed_is_warned_of() {
    let f = Fixture::new();
    install_pi(&f, "", &[("a", 100)]);
    for (login, warns) in
        [(json!({"type": "api_key", "key": KEY}), false), (json!({"refresh": KEY}), true)]
    {
        f.write("home/.pi/agent/auth.json", json!({"anthropic": login}).to_string());
        assert_eq!(
            f.run(&["pi", "-p"]).ok().stderr.contains("until its access token expires"),
            warns
        );
        assert_eq!(f.receipt()["readable_secrets"], json!(["any in ~/.pi/agent/auth.json"]));
    }
}

#[test]
fn harness_check_reports_every_fault_in_a_gateway_table() {
    let f = Fixture::new();
    let faults = "[gateway]\nalso = ['/x']\n[[gateway.routes]]\nwhen = ['!evn:A']\nurl = ['{env:A']\n\
        [[gateway.providers]]\neach = 'env:*'\nurl = 'a:b'\nvariable_forms = ['$']\n[[gateway.logins]]\nfile = 'x'\n";
    f.write("own.toml", f.run(&["harness", "show", "sidecar-message"]).stdout + faults);
    let out = f
        .run(&["harness", "check", "../own.toml"])
        .refuses("invalid_harness_contract", "11 problems");
    out.says("routes[0].when").says("routes[0].pin").says("providers[0].each").says("logins[0]");
}
