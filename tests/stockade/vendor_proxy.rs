//! Claude Code's proxy, which stands in for its vendor: what its hooks, servers and commands make of it.

use serde_json::json;

use crate::real_as_bare::{KEY, anthropic, vendor};
use crate::real_clis::{CLAUDE, completed};
use crate::support::peer::Peer;

#[test]
fn a_hook_reaches_what_it_does_bare_and_a_command_has_its_own_variables() {
    let (mut f, mut model, server) = vendor(&["api.anthropic.com", "docs.example.test"], |it| {
        it.line.ends_with("/page").then(|| json!(1))
    });
    let (near, plain_proxy) = (Peer::saying("near"), Peer::saying("proxied"));
    f.set("ANTHROPIC_API_KEY", KEY);
    f.set("HTTP_PROXY", &plain_proxy.url);
    f.set("http_proxy", &plain_proxy.url);
    f.set("NO_PROXY", "intranet.test");
    let hook = r#"
        curl -s -o /dev/null -w '%{http_code}\n' -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/messages \
            -d '{"model": "m", "messages": [{"role": "user", "content": "judge"}]}'
        python3 -c 'import urllib.request as r; print(r.urlopen("https://api.anthropic.com/page").status)'
        curl -s -w '\n' https://docs.example.test/page
        # A browser drops the password.
        curl -s -w '\n' -x "${HTTPS_PROXY#*@}" https://docs.example.test/page
        curl -s -w '\n' --connect-to intranet.test:80:NEAR http://intranet.test/
    "#;
    f.script("ws/hook", &format!("exec >hook.out 2>&1{}", hook.replace("NEAR", &near.address)));
    let hooks =
        json!({"PreToolUse": [{"hooks": [{"type": "command", "command": f.at("ws/hook")}]}]});
    f.write("home/.claude/settings.json", json!({"hooks": hooks}).to_string());
    let show = "echo $HTTPS_PROXY $https_proxy $SSL_CERT_FILE $CURL_CA_BUNDLE $NODE_EXTRA_CA_CERTS $CLAUDE_ENV_FILE";
    let port = near.port.to_string();
    CLAUDE.ask_with(&f, &["--allow-local", &port], &[&format!("RUN: {show} >command.out")]).ok();
    assert_eq!(f.read("ws/hook.out"), "200\n200\n1\n1\nnear\n");
    assert_eq!(f.read("ws/command.out"), f.host(show));
    // The hook's own request to the model got the key, and so it is counted.
    let judged = server.requests().into_iter().find(|it| it.line == "POST /v1/messages").unwrap();
    assert_eq!(judged.header("x-api-key"), KEY);
    model.agrees_with(&f.receipt());
}

#[test]
fn the_clis_proxy_keeps_to_the_network_rules_and_the_budget() {
    let (mut f, _model, server) = anthropic(json!({}));
    let local = Peer::saying("local");
    f.set("ANTHROPIC_API_KEY", KEY);
    f.prepend_path(&f.at("bin"));
    let via = r#"via() { curl -s -o /dev/null -w '%{http_connect} %{http_code}\n' --noproxy '' --cacert $NODE_EXTRA_CA_CERTS \
        -x http://$LOGIN$(echo $ANTHROPIC_BASE_URL | cut -d/ -f3) "$@"; }; LOGIN=stockade:cli@"#;
    let script =
        format!("{via}; via {0}; via -p {0}; LOGIN= via {0}; LOGIN= via -p {0}", local.url);
    for network in ["external", "none"] {
        f.agent(&["--network", network], &script).prints("000 403\n403 000\n000 403\n403 000");
    }
    assert_eq!(local.lines(), Vec::<String>::new());

    let script = format!(
        r#"{via}; ask() {{ via -H "x-api-key: $1" -d '{{"model": "m", "messages": []}}' "https://api.anthropic.com/$2"; }}
        ask other v1/messages
        for path in v1/messages/batches api/eval/a api/eval/%2e%2e/%2e%2e/v1/messages v1/messages v1/messages; do
            ask $ANTHROPIC_API_KEY $path
        done"#
    );
    let out = f.agent(&["--network", "none", "--max-tokens", "1"], &script).exits(124);
    assert!(out.stdout.starts_with(&("200 403\n".repeat(4) + "200 200\n")), "{out:?}");
    assert_eq!(server.lines(), ["POST /v1/messages"]);
}

#[test]
fn http_proxy_alone_takes_claudes_requests_as_it_does_bare() {
    let (mut f, mut model, _server) = anthropic(json!({}));
    let proxy = f.host("echo -n $HTTPS_PROXY");
    f.env.retain(|(name, _)| name != "HTTPS_PROXY");
    // ALL_PROXY stays, and leads to a proxy that refuses everything.
    f.set("HTTP_PROXY", proxy);
    f.set("ANTHROPIC_API_KEY", KEY);
    CLAUDE.ask(&f, &["hello"]).ok();
    completed(&f, &mut model);
}

#[test]
fn the_workspaces_proxy_is_for_commands_only_and_the_launch_says_so() {
    let (mut f, mut model, _server) = anthropic(json!({}));
    let theirs = Peer::saying("");
    f.set("ANTHROPIC_API_KEY", KEY);
    let env = json!({"HTTPS_PROXY": theirs.url, "NO_PROXY": "a.test"});
    f.write("ws/.claude/settings.json", json!({"env": env}).to_string());
    let prompt = "RUN: echo $HTTPS_PROXY $NO_PROXY >out";
    CLAUDE.ask(&f, &[prompt]).ok().says("HTTPS_PROXY in .claude/settings.json does not apply");
    completed(&f, &mut model);
    assert_eq!(f.read("ws/out"), format!("{} a.test,127.0.0.1\n", theirs.url));
    assert_eq!(theirs.lines(), Vec::<String>::new());

    CLAUDE.ask(&f, &[prompt, "--setting-sources", "user"]).ok();
    assert_eq!(f.read("ws/out"), f.host("echo $HTTPS_PROXY $NO_PROXY"));
}
