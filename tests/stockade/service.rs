//! The JSON-RPC service: runs, events, tokens, bad requests and crashes.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::records::{append, claude};
use crate::support::service::and;
use crate::support::{Fixture, Who, changes, eventually, is_alive, text};

fn shell(script: &str) -> Value {
    json!({"command": ["bash", "-c", script]})
}

#[test]
fn a_bound_session_runs_under_its_contract() {
    let f = Fixture::of(Who::User);
    f.write("ws/docs/old", "");
    let (_service, mut rpc) = f.serve();
    let own = json!({"session": rpc.call("session.create", json!({}))["session"]});
    let mode = |name| f.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("socket"), mode("state/operator.token")], [0o600; 2]);
    assert_eq!(rpc.fails("run.start", and(&own, shell("true"))), "session_unbound");
    assert_eq!(
        rpc.fails("contract.bind", and(&own, json!({"contract": {}}))),
        "invalid_write_contract"
    );
    let contract = json!({"execution_root": f.at("ws"), "allowed_prefixes": [" docs "]});
    rpc.call("contract.bind", and(&own, json!({"contract": contract})));
    assert_eq!(
        rpc.call("contract.resolve", own.clone())["allowed_prefixes"],
        json!([f.at("ws/docs")])
    );
    let mut may_write =
        |path| rpc.call("contract.check", and(&own, json!({"path": path})))["write"].clone();
    assert_eq!([may_write("docs/a"), may_write("a")], [true, false]);

    let options = json!({"stdin": "in\n", "env": {"SET": "v"}, "stdout": f.at("out"), "labels": {"a": "b"}, "timeout": 60});
    let started =
        rpc.call("run.start", and(&and(&own, options), shell("cat; echo $SET; touch a docs/a")));
    let receipt = rpc.call("run.wait", own.clone());
    assert_eq!((&started["run"], changes(&receipt)), (&json!(1), vec!["created docs/a".into()]));
    assert_eq!((f.read("out").as_str(), &receipt["labels"]), ("in\nv\n", &json!({"a": "b"})));
    assert!(f.read(text(&started["stderr"])).contains("Permission denied"));
    assert_eq!(f.receipt()["session"], own["session"]);

    rpc.call("run.start", and(&own, shell("sleep 100")));
    assert_eq!(rpc.fails("run.start", and(&own, shell("true"))), "session_busy");
    let released = [(); 2].map(|()| rpc.call("contract.release", own.clone())["released"].clone());
    assert_eq!(
        (released, &rpc.call("run.get", own.clone())["running"]),
        ([json!(true), json!(false)], &json!(true))
    );
    // A call that waits does not keep the next from being read.
    writeln!(rpc.socket.get_ref(), "{}", rpc.request("run.wait", own.clone())).unwrap();
    assert_eq!(rpc.call("run.cancel", own.clone())["ending"]["kind"], "interrupted");
    assert_eq!(rpc.receive()["result"]["run"], 2);

    rpc.call("contract.bind", and(&own, json!({"contract": contract, "ttl_seconds": 0})));
    assert_eq!(rpc.fails("contract.resolve", own.clone()), "session_unbound");
    assert_eq!(rpc.call("contract.purge", json!({}))["purged"], 1);
    rpc.call("session.remove", own.clone());
    assert_eq!((rpc.fails("session.get", own), f.sessions()), ("session_not_found".into(), 0));
}

#[test]
fn a_link_that_a_run_leaves_does_not_widen_the_binding() {
    let f = Fixture::new();
    f.write("outside/out/inner/file", "");
    let (_service, mut rpc) = f.serve();
    let (own, _) = rpc.bound_session(&f);
    let contract = json!({"execution_root": f.at("ws"), "allowed_prefixes": ["../outside/out", "../outside/out/inner"]});
    rpc.call("contract.bind", and(&own, json!({"contract": contract})));
    rpc.call(
        "run.start",
        and(&own, shell("cd ../outside/out && rm -r inner && ln -s ../../home inner")),
    );
    assert_eq!(rpc.call("run.wait", own.clone())["exit"]["code"], 0);
    assert_eq!(rpc.fails("run.start", and(&own, shell("true"))), "invalid_write_contract");
}

#[test]
fn a_session_token_reaches_its_own_session_and_widens_nothing() {
    let f = Fixture::new();
    let (_service, mut operator) = f.serve();
    let [(own, token), (other, _)] = [(); 2].map(|()| operator.bound_session(&f));
    let entry =
        json!({"namespace": "n", "key": "k", "value": 1, "path": "a", "target": other["session"]});
    let all = and(&entry, and(&shell("true"), json!({"contract": {"execution_root": "/"}})));
    let mut holder = f.connect(&token);
    let refusal = json!({"code": -32000, "message": "unauthorized"});
    for method in [
        "context.set",
        "context.get",
        "context.list",
        "context.clear",
        "contract.resolve",
        "contract.check",
        "session.get",
        "events.list",
    ] {
        holder.call(method, and(&own, all.clone()));
        for session in [
            other["session"].clone(),
            json!(format!("ses_{}", "0".repeat(32))),
            json!("ses_"),
            Value::Null,
        ] {
            assert_eq!(
                holder.respond(method, and(&all, json!({"session": session})))["error"],
                refusal
            );
        }
    }
    let for_operators = "contract.bind contract.release contract.purge run.start run.launch run.cancel context.fork \
                         session.create session.list session.fork session.remove session.rotate_token";
    for method in for_operators.split(' ') {
        assert_eq!(holder.respond(method, and(&own, all.clone()))["error"], refusal, "{method}");
    }
    let blank = and(&own, json!({"namespace": " ", "key": "k"}));
    assert_eq!(holder.respond("context.get", blank.clone())["error"].get("data"), None);
    assert!(operator.respond("context.get", blank)["error"]["data"]["message"].is_string());

    assert_eq!(token.len(), 43);
    f.assert_no_file_holds("state", &token);
    let mut listener = f.connect(&token);
    listener.call("events.subscribe", own.clone());
    let rotated = operator.call("session.rotate_token", own.clone());
    assert_eq!(holder.fails("context.list", own.clone()), "unauthorized");
    assert_eq!(listener.receive()["params"]["reason"], "unauthorized");
    f.connect(text(&rotated["token"])).call("context.list", own.clone());
    for stored in ["{}", r#"{"hash": ""}"#, "x"] {
        f.write(&format!("state/sessions/{}/token.json", text(&own["session"])), stored);
        assert_eq!(f.connect("").fails("context.list", own.clone()), "unauthorized");
    }
}

#[test]
fn a_runs_own_socket_serves_only_that_run() {
    let f = Fixture::new();
    let (_service, mut operator) = f.serve();
    let (other, other_token) = operator.bound_session(&f);
    let script = r#"
import errno, json, os, socket, sys
def call(method, token=os.environ['STOCKADE_TOKEN'], path=os.environ['STOCKADE_SOCKET'], **params):
    s = socket.socket(socket.AF_UNIX)
    if error := s.connect_ex(path): return print(errno.errorcode[error])
    s.sendall(json.dumps({'jsonrpc': '2.0', 'id': 1, 'method': method, 'params': dict(params, token=token)}).encode() + b'\n')
    reply = json.loads(s.makefile().readline())
    return reply['result'] if 'result' in reply else print(reply['error']['message'])
os.system('touch .envrc')
print(call('run.get')['denials'][0]['operation'])
call('context.list', session=sys.argv[1])
call('context.list', session=sys.argv[1], token=sys.argv[2])
call('session.list', token=sys.argv[3])
call('contract.bind', contract={'execution_root': '/'})
call('session.list', token=sys.argv[3], path=sys.argv[4])"#;
    f.run(&[
        "-q",
        "python3",
        "-c",
        script,
        text(&other["session"]),
        &other_token,
        &operator.token,
        &f.at("socket"),
    ])
    .ok()
    .prints(&format!("write\n{}EACCES", "unauthorized\n".repeat(4)));
}

#[test]
fn events_continue_from_a_position_and_a_client_that_does_not_read_stalls_nothing() {
    let f = Fixture::new();
    let records: Vec<_> = (0..3000).map(|n| claude::answer(&n.to_string(), 1, 2)).collect();
    f.write("ws/records", crate::support::records::lines(&records));
    claude::stand_in(
        &f,
        &format!(
            "if [ -e $T ]; then {}else cat records >$T; fi",
            append("$T", &[claude::answer("last", 1, 2)])
        ),
    );
    let (_service, mut rpc) = f.serve();
    let (own, token) = rpc.bound_session(&f);
    let [mut stalled, mut gone] = [(); 2].map(|()| f.connect(&token));
    [&mut stalled, &mut gone]
        .into_iter()
        .for_each(|client| drop(client.call("events.subscribe", own.clone())));
    drop(gone);
    let mut ids = Vec::new();
    for responses in [3000, 1] {
        rpc.call("run.start", and(&own, json!({"command": ["claude", "-p"]})));
        let receipt = rpc.call("run.wait", own.clone());
        assert_eq!(receipt["usage"]["responses"], responses);
        ids.push(receipt["native_session_ids"].clone());
    }
    assert_eq!(ids[0], ids[1]);
    let mut all = Vec::new();
    while all
        .last()
        .is_none_or(|last: &Value| last["run"] != 2 || last["event"]["type"] != "run_ended")
    {
        all.push(stalled.receive()["params"].take());
        assert_eq!(all[all.len() - 1]["position"], all.len());
    }
    let from = and(&own, json!({"position": all.len() - 9, "limit": 4}));
    let page = rpc.call("events.list", from.clone());
    assert_eq!(
        (&page["events"], &page["next_position"]),
        (&json!(all[all.len() - 9..][..4]), &json!(all.len() - 5))
    );
    rpc.call("events.subscribe", from);
    assert_eq!(rpc.receive()["params"], all[all.len() - 9]);
}

#[test]
fn a_bad_request_gets_an_error_and_the_service_goes_on() {
    let f = Fixture::new();
    let (_service, mut rpc) = f.serve();
    let (own, _) = rpc.bound_session(&f);
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    let start = |more| rpc.request("run.start", and(&and(&own, shell("true")), more));
    let bind = |more| {
        rpc.request(
            "contract.bind",
            and(&own, json!({"contract": {"execution_root": "/", "x": more}})),
        )
    };
    for (line, number, code) in [
        ("{".into(), -32700, "invalid_arguments"),
        ("[]".into(), -32600, "invalid_arguments"),
        ("7".into(), -32600, "invalid_arguments"),
        (r#"{"id": 1, "method": "session.list"}"#.into(), -32600, "invalid_arguments"),
        (
            r#"{"jsonrpc": "2.0", "id": 1, "method": "session.list", "params": [1]}"#.into(),
            -32602,
            "invalid_arguments",
        ),
        (r#"{"jsonrpc": "2.0", "id": 1, "method": "session.list"}"#.into(), -32000, "unauthorized"),
        (rpc.request("nothing", json!({})), -32601, "invalid_arguments"),
        (rpc.request("run.wait", and(&own, json!({"run": "one"}))), -32602, "invalid_arguments"),
        (start(json!({"max_tokenz": 1})), -32602, "invalid_arguments"),
        (start(json!({"command": "true"})), -32602, "invalid_arguments"),
        (start(json!({"command": ["no-such-program"]})), -32000, "command_not_found"),
        (bind(nested(40)), -32000, "limit_exceeded"),
        (bind(json!("x".repeat(1 << 20))), -32000, "limit_exceeded"),
        (start(json!({"x": nested(101)})), -32000, "limit_exceeded"),
        ("[".repeat(100_000), -32700, "limit_exceeded"),
        (" ".repeat(17 << 20), -32000, "limit_exceeded"),
    ] {
        let error = &rpc.exchange(&line)["error"];
        assert_eq!(
            (&error["code"], &error["message"]),
            (&json!(number), &json!(code)),
            "{line:.99}"
        );
    }
    let (call, notification) =
        (rpc.request("session.get", own), r#"{"jsonrpc": "2.0", "method": "nothing"}"#);
    let batch = rpc.exchange(&format!("{notification}\n[{notification}, {call}, 1]"));
    assert_eq!(
        (&batch[0]["result"]["runs"], &batch[1]["error"]["code"]),
        (&json!(0), &json!(-32600))
    );
    f.run(&["serve", "--socket", &f.at("socket")]).refuses("invalid_arguments", "in use");
    f.run(&["serve", "--http", "192.0.2.1:80"]).refuses("invalid_arguments", "loopback");
}

#[test]
fn ending_the_service_ends_its_runs_and_each_gets_a_receipt() {
    for (signal, ending) in [(Signal::SIGTERM, "interrupted"), (Signal::SIGKILL, "killed")] {
        let f = Fixture::new();
        let (mut service, mut rpc) = f.serve();
        let (own, _) = rpc.bound_session(&f);
        rpc.call("run.start", and(&own, shell("echo $$ >pid; exec sleep 100")));
        eventually("the agent runs", || f.exists("ws/pid") && f.read("ws/pid").ends_with('\n'));
        service.signal(signal);
        service.child.wait().unwrap();
        eventually("the agent is gone", || !is_alive(f.read("ws/pid").trim()));
        let (_service, mut rpc) = f.serve();
        assert_eq!(rpc.call("run.wait", own)["ending"]["kind"], ending);
    }
}

#[test]
fn a_kill_at_any_point_loses_no_acknowledged_write() {
    let f = Fixture::new();
    let (mut acknowledged, mut seed) = (Vec::new(), 1u64);
    for _ in 0..20 {
        let (mut service, mut rpc) = f.serve();
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let (own, token) = rpc.bound_session(&f);
        let pid = service.pid();
        let killer = std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_micros((seed >> 33) % 40_000));
            nix::sys::signal::kill(pid, Signal::SIGKILL)
        });
        let ran = rpc.respond("run.start", and(&own, shell("true"))).get("result").is_some();
        let mut set = |n: &u64| {
            rpc.respond(
                "context.set",
                and(&own, json!({"namespace": "n", "key": (n % 7).to_string(), "value": n})),
            )
        };
        let count = (0..).take_while(|n| set(n).get("result").is_some()).count() as u64;
        killer.join().unwrap().unwrap();
        service.child.wait().unwrap();
        acknowledged.push((own, token, ran, count));
    }
    let _service = f.serve();
    for (own, token, ran, count) in acknowledged {
        let mut rpc = f.connect(&token);
        rpc.call("contract.resolve", own.clone());
        assert!(!ran || rpc.call("run.wait", own.clone())["run"] == 1);
        for n in count.saturating_sub(7)..count {
            let value = &rpc.call(
                "context.get",
                and(&own, json!({"namespace": "n", "key": (n % 7).to_string()})),
            )["value"];
            assert!(*value == n || *value == count, "{n} of {count} is {value}");
        }
    }
}

#[test]
fn a_policy_narrows_the_binding_and_a_session_keeps_its_workspace() {
    let f = Fixture::new();
    f.link("ws/link", &f.at("outside/hidden"));
    let (_service, mut rpc) = f.serve();
    let (own, token) = rpc.bound_session(&f);
    for (policy, made, refused) in [
        ("read-only", &[][..], &["write ws/a.md 1", "write ws/b 1"][..]),
        ("docs", &["created a.md"], &["write ws/b 1"]),
        ("workspace", &["created b"], &[]),
    ] {
        rpc.call(
            "run.start",
            and(&and(&own, shell("[ -e a.md ] || echo >a.md; echo >b")), json!({"policy": policy})),
        );
        assert_eq!(changes(&rpc.call("run.wait", own.clone())), made);
        assert_eq!(f.denials(), refused);
    }
    let elsewhere = and(&and(&own, shell("true")), json!({"workspace": f.at("outside")}));
    assert_eq!(rpc.fails("run.launch", elsewhere), "invalid_write_contract");
    let answer = f.connect(&token).call("contract.check", and(&own, json!({"path": "link"})));
    assert!(answer["read"] == false && !answer.to_string().contains("hidden"));
}

#[test]
fn a_wait_that_is_abandoned_gives_its_place_back() {
    let f = Fixture::new();
    let (service, mut rpc) = f.serve();
    let (own, token) = rpc.bound_session(&f);
    rpc.call("run.start", and(&own, shell("sleep 100")));
    let threads = || std::fs::read_dir(format!("/proc/{}/task", service.pid())).unwrap().count();
    let (before, holder) = (threads(), f.connect(&token));
    (0..8).for_each(|_| {
        writeln!(holder.socket.get_ref(), "{}", holder.request("run.wait", own.clone())).unwrap()
    });
    eventually("the waits begin", || threads() >= before + 8);
    drop(holder);
    eventually("the waits end", || threads() <= before);
}

#[test]
fn a_launch_keeps_to_a_binding_and_can_be_cancelled_by_a_service_that_ignores_sigterm() {
    let mut f = Fixture::new();
    f.through = ["bash", "-c", r#"trap '' TERM; exec "$0" "$@""#].map(Into::into).to_vec();
    f.write("ws/docs/kept", "");
    let (_service, mut rpc) = f.serve();
    let (own, _) = rpc.bound_session(&f);
    let contract = json!({"execution_root": f.at("ws"), "allowed_prefixes": ["docs"]});
    rpc.call("contract.bind", and(&own, json!({"contract": contract})));
    let run = and(&own, shell("touch outside; touch docs/inside; sleep 100"));
    assert_eq!(
        rpc.fails("run.launch", and(&run, json!({"contract": contract}))),
        "invalid_arguments"
    );
    rpc.call("run.launch", run);
    eventually("the agent has written", || f.exists("ws/docs/inside"));
    assert_eq!(rpc.call("events.list", and(&own, json!({"limit": 0})))["next_position"], 1);
    assert_eq!(changes(&rpc.call("run.cancel", own.clone())), ["created docs/inside"]);
    assert_eq!(f.denials(), ["write ws/outside 1"]);

    rpc.call("contract.bind", and(&own, json!({"contract": contract, "ttl_seconds": 0})));
    assert_eq!(rpc.fails("run.launch", and(&own, shell("true"))), "session_unbound");
}

#[test]
fn a_refused_launch_replaces_an_old_receipt_and_follows_no_link_of_an_agents() {
    let f = Fixture::new();
    f.write("other/file", "");
    f.sh(&["-C", "../other"], "ln -s ../outside out").ok();
    let (_service, mut rpc) = f.serve();
    for (receipt, is_replaced) in [("other/out/receipt", false), ("other/receipt", true)] {
        f.write(receipt, "old");
        let run = json!({"command": [], "workspace": f.at("other"), "receipt": f.at(receipt)});
        assert_eq!(rpc.fails("run.launch", run), "invalid_arguments");
        assert_eq!(f.read(receipt).contains("invalid_arguments"), is_replaced, "{receipt}");
    }
}

#[test]
fn the_callers_receipt_file_is_whole_once_wait_has_answered() {
    let f = Fixture::new();
    let (_service, mut client) = f.serve();
    for number in 0..10 {
        let file = format!("outside/{number}.json");
        let run = json!({"workspace": f.at("ws"), "command": ["true"], "receipt": f.at(&file)});
        let session = json!({"session": client.call("run.launch", run)["session"]});
        let receipt = client.call("run.wait", session);
        let written: Value = serde_json::from_str(&f.read(&file)).unwrap();
        assert_eq!(written["started_at"], receipt["started_at"]);
    }
}
