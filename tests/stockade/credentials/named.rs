//! `--allow-credential`: the built-in `gh`, and a service that the user defines.

use super::servers::{authorized, guarded};
use super::{PROGRAMS, SECRET, confined, reasons, uses, with_git};
use crate::support::peer::{Peer, reply};
use crate::support::{Fixture, listed};

const FILE: &str = ".config/stockade/credentials/tracker.toml";

/// The user's proxy leads GitHub's name to a loopback server, and refuses everything else.
fn with_gh() -> (Fixture, Peer) {
    let mut f = with_git("");
    let server = guarded(&f, |_, out| {
        reply(out, "200 OK\r\ncontent-type: application/json", r#"{"data": {}, "login": "me"}"#)
    });
    f.set("HTTPS_PROXY", Peer::proxy("api.github.com:443", &server).url);
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    f.link("bin/gh", &format!("{PROGRAMS}/gh"));
    f.write(".config/gh/config.yml", "version: \"1\"\n");
    f.write(".config/gh/hosts.yml", format!("github.com:\n  user: me\n  oauth_token: {SECRET}\n  users:\n    me:\n      oauth_token: {SECRET}\n"));
    (f, server)
}

#[test]
fn gh_reads_and_works_on_pull_requests_only_when_asked() {
    let (f, server) = with_gh();
    let script = "gh api user --jq .login; gh api repos/a/b/pulls -f title=x --silent
                  gh api graphql --silent -f query='query { viewer { login } }'
                  gh api graphql --silent -f query='mutation A($i: AddCommentInput!) { it: addComment(input: $i) { clientMutationId } }'";
    confined(&f, &[], script).exits(4);
    assert_eq!(server.lines(), [""; 0]);
    confined(&f, &["--allow-credential", "gh"], &format!("{script}; gh auth token"))
        .ok()
        .prints("me\nstockade-stand-in");
    let used = listed(&f.receipt(), "credentials", &["name", "host", "operation", "count"]);
    assert_eq!(used, ["gh api.github.com GET 1", "gh api.github.com POST 3"]);
}

#[test]
fn gh_changes_no_branch_and_no_setting() {
    let (f, server) = with_gh();
    let graphql = |query: &str| format!("graphql -f query='{query}'");
    let calls = [
        "-X DELETE repos/a/b".into(),
        "-X PUT repos/a/b/pulls/1/merge".into(),
        "-X PATCH repos/a/b/git/refs/heads/main -f sha=1".into(),
        "-X PATCH repos/a/b/issues/%2e%2e -f name=x".into(),
        "user/keys -f key=x".into(),
        graphql("mutation { mergePullRequest(input: {}) { clientMutationId } }"),
        graphql("mutation { addComment: deleteRef(input: {}) { clientMutationId } }"),
        graphql(
            "mutation { ...F } fragment F on Mutation { deleteRef(input: {}) { clientMutationId } }",
        ),
        graphql(
            "query A { viewer { login } } mutation B { deleteRef(input: {}) { clientMutationId } }",
        ),
        graphql(
            "query A { viewer { login } } #\r mutation B { deleteRef(input: {}) { clientMutationId } }",
        ),
    ];
    let script: Vec<String> =
        calls.iter().map(|call| format!("gh api --silent {call} || echo refused")).collect();
    confined(&f, &["--allow-credential", "gh"], &script.join("\n"))
        .prints(&["refused"; 10].join("\n"));
    assert_eq!(server.lines(), [""; 0]);
    assert!(
        reasons(&f)
            .contains("DELETE https://api.github.com/repos/a/b the credential `gh` does not allow")
    );
}

fn with_tracker(rest: &str) -> (Fixture, Peer) {
    let mut f = with_git("");
    let server = guarded(&f, |request, out| reply(out, "200 OK", &request.body));
    f.set("SSL_CERT_FILE", f.at("ca.pem"));
    let allow = "[[allow]]\nmethods = ['GET', 'POST']\npaths = ['issues', 'issues/*']";
    f.write(FILE, format!("url = '{}/v1'\n{rest}\n{allow}\n", server.url));
    (f, server)
}

#[test]
fn a_service_of_the_users_gets_the_listed_methods_and_paths() {
    let (mut f, server) = with_tracker("variables = ['TRACKER_KEY']");
    let options = ["--allow-credential", "tracker"];
    f.run(&["run", options[0], options[1], "--", "true"])
        .refuses("invalid_arguments", "Set TRACKER_KEY");
    f.set("TRACKER_KEY", SECRET);
    let script = "at=$STOCKADE_URL_TRACKER; curl -s $at/issues/1 -d text; curl -s $at/issues?page=2
        for rest in /admin /issues/1/x /issues/../admin '/issues/1 -X DELETE' '/issues/1 -d _method=DELETE' '/issues/1 -F _method=DELETE'; do
          curl -s --path-as-is -o /dev/null -w ' %{http_code}' $at$rest
        done";
    confined(&f, &options, script).ok().prints("text 403 403 403 403 403 403");
    assert_eq!(authorized(&server), ["POST /v1/issues/1", "GET /v1/issues?page=2"]);
    assert_eq!(uses(&f), ["tracker GET", "tracker POST"]);
    let plan = f.run(&["run", "--dry-run", options[0], options[1], "--", "true"]).ok().stdout;
    assert!(
        plan.contains(&format!("tracker: request at {}", server.address)) && !plan.contains(SECRET)
    );
}

#[test]
fn a_command_gives_the_secret_unless_an_agent_could_write_it() {
    let (f, server) = with_tracker("command = ['print-key']");
    let options = ["--allow-credential", "tracker"];
    f.write(".key", format!("{SECRET}\n"));
    f.script("bin/print-key", "echo asked >>~/.asked; cat ~/.key");
    confined(&f, &options, "curl -sf $STOCKADE_URL_TRACKER/issues{,/1}").ok();
    assert_eq!((authorized(&server).len(), f.read(".asked")), (2, "asked\n".into()));

    f.script("ws/print-key", "cat ~/.key");
    f.write(FILE, f.read(FILE).replace("print-key", &f.at("ws/print-key")));
    f.run(&["run", options[0], options[1], "--", "true"])
        .refuses("invalid_policy", "an agent can write");
}

#[test]
fn a_mistake_in_a_name_or_a_file_refuses_the_launch() {
    let (f, _server) = with_tracker("command = ['true']");
    let run = |name| f.run(&["run", "--allow-credential", name, "--", "true"]);
    run("traker").refuses("invalid_arguments", "no credential named `traker`");
    run("../x").refuses("invalid_arguments", "not a credential's name");
    f.run(&["run", "--allow-push", "refs/heads/a", "--", "true"])
        .refuses("invalid_arguments", "not a branch's name");
    let good = f.read(FILE);
    for (old, new, cause) in [
        ("'GET'", "'TRACE'", "not a method"),
        ("'issues',", "'/issues',", "no slash in front"),
        ("paths", "path", "path"),
    ] {
        f.write(FILE, good.replace(old, new));
        run("tracker").refuses("invalid_policy", cause);
    }
    f.write(FILE, format!("\u{feff}{}", good.replace('\n', "\r\n")));
    run("tracker").ok();
}
