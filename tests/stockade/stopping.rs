//! Those who stop a run, or wait for it, while its supervisor is killed.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Fixture, Running, text};

/// A run whose agent reports the request to stop and carries on. Its supervisor is suspended, so
/// that it writes no receipt before it is killed.
fn stubborn_run(f: &Fixture) -> Running {
    let script = "trap 'echo asked' TERM; echo up; while :; do read -r; done";
    let mut run = f.start(&["run", "--", "bash", "-c", script]);
    assert_eq!(run.line(), "up");
    run.signal(Signal::SIGSTOP);
    run
}

fn kill_once_asked(run: &mut Running) {
    assert_eq!(run.line(), "asked");
    run.signal(Signal::SIGKILL);
}

#[test]
fn a_cancel_gets_the_receipt_of_a_run_whose_supervisor_is_killed_meanwhile() {
    let f = Fixture::new();
    let (_service, mut client) = f.serve();
    let mut run = stubborn_run(&f);
    let session = json!({"session": f.json(&["list"])[0]["session"]});
    let methods = ["run.wait", "run.cancel", "run.cancel"];
    for method in methods {
        writeln!(client.socket.get_ref(), "{}", client.request(method, session.clone())).unwrap();
    }
    kill_once_asked(&mut run);
    for _ in methods {
        let answer = client.receive();
        assert_eq!(answer["result"]["seal"]["recovered"], true, "{answer}");
    }
}

#[test]
fn one_stop_does_not_hold_up_another() {
    let f = Fixture::new();
    let mut run = stubborn_run(&f);
    let session = f.json(&["list"])[0]["session"].clone();
    let stops = [(); 3].map(|()| f.start(&["stop", text(&session)]));
    kill_once_asked(&mut run);
    for stop in stops {
        stop.finish().ok();
    }
    assert_eq!(f.receipt()["seal"]["recovered"], true);
}
