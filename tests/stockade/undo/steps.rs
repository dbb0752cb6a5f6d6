//! Steps: listing them, their diffs, and going back to one.

use serde_json::{Value, json};

use super::exactly::tree;
use super::live::{Agent, with_agent};
use crate::real_clis::{CLAUDE, CODEX, Cli};
use crate::real_interactive::{converse, submit};
use crate::support::model::{Model, script};
use crate::support::pty::Pty;
use crate::support::{Fixture, Who, changes, listed, text};

fn steps(f: &Fixture) -> Vec<Value> {
    f.json(&["steps"]).as_array().unwrap().clone()
}

fn rewound_by_one_step(cli: &Cli) {
    let (f, _model) = Model::start(Who::Caller);
    f.host("seq 3 >file");
    let commands = [
        "echo one >>file; echo x >made",
        "cat file; touch ../outside/refused",
        "echo two >>file; rm made; echo y >other",
    ];
    cli.ask(&f, &[&script(commands.iter().map(|it| json!({"shell": it})).collect())]).ok();
    let steps = steps(&f);
    let described: Vec<_> = steps
        .iter()
        .map(|it| (changes(it).join(", "), listed(it, "denials", &["operation"]).len()))
        .collect();
    let expected = [
        ("modified file, created made", 0),
        ("", 1),
        ("modified file, deleted made, created other", 0),
    ];
    assert_eq!(described, expected.map(|(changes, denials)| (changes.to_owned(), denials)));
    for (number, (step, command)) in (1..).zip(steps.iter().zip(commands)) {
        assert_eq!(
            [&step["step"], &step["turn"], &step["overlaps"]],
            [&json!(number), &json!(1), &json!(false)]
        );
        let [call] = &step["tool_calls"].as_array().unwrap()[..] else { panic!("{step}") };
        assert!(text(&call["input"]).contains(command), "{step}");
    }
    assert!(f.run(&["steps"]).ok().stdout.contains("  deleted    made\n"));
    let diff = f.run(&["diff", "--step", "3", "--", "file"]).ok().stdout;
    assert!(diff.ends_with(" one\n+two\n") && !diff.contains("other"), "{diff}");

    let page = f.run(&["export", "--format", "html"]).ok().stdout;
    let order = [
        "echo one",
        "Step 1 changed 2 files",
        ">+one<",
        "echo two",
        "Step 3 changed 3 files",
        ">+two<",
    ];
    let conversation =
        page.split_once("id=conversation").unwrap().1.split_once("id=refusals").unwrap().0;
    order.iter().fold(conversation, |rest, next| {
        rest.split_once(next).unwrap_or_else(|| panic!("no {next}")).1
    });

    f.run(&["undo", "--from-step", "3"]).ok();
    assert_eq!(f.host("ls; cat file made"), "file\nmade\n1\n2\n3\none\nx\n");
    f.run(&["redo"]).ok();
    assert_eq!(f.host("ls; tail -1 file"), "file\nother\ntwo\n");
}

#[test]
fn claude_is_rewound_by_one_step() {
    rewound_by_one_step(&CLAUDE);
}

#[test]
fn codex_is_rewound_by_one_step() {
    rewound_by_one_step(&CODEX);
}

#[test]
fn the_last_turn_is_what_was_done_for_the_last_prompt() {
    let (f, _model) = Model::start(Who::Caller);
    let mut pty = Pty::shell(&f);
    // This CLI also asks the model for a title, which is no step.
    pty.send("$S codex\n");
    pty.expect("for shortcuts");
    converse(&f, &mut pty, "one");
    converse(&f, &mut pty, "two");
    submit(&mut pty, "/quit", "stockade: completed");
    let turns: Vec<_> =
        steps(&f).iter().map(|it| (it["turn"].clone(), changes(it).join(", "))).collect();
    assert_eq!(turns, [(json!(1), "created one".into()), (json!(2), "created two".into())]);
    f.run(&["undo", "--last-turn"]).ok();
    assert_eq!(f.host("ls"), "one\n");
}

#[test]
fn a_run_goes_back_step_by_step_and_path_by_path() {
    let (f, _upstream) = with_agent();
    f.host("mkdir -p dir/sub; echo 0 | tee dir/sub/a b; head -c 5M /dev/urandom >large");
    let mut trees = vec![tree(&f, "ws")];
    let mut agent = Agent::start(&f, &[]);
    for command in [
        r"printf '\0one' | tee binary >>large; echo 1 >>b",
        r"printf '\0two' | tee binary >>large",
        "rm -r binary dir; mv large b",
    ] {
        agent.asks().does(command);
        trees.push(tree(&f, "ws"));
    }
    agent.end();
    f.run(&["undo", "--from-step", "4"]).refuses("invalid_arguments", "no step 4");
    f.run(&["undo", "--", "dri"]).refuses("invalid_arguments", "did not change");
    f.run(&["undo", "--", "dir/sub/a"]).ok();
    assert_eq!(f.host("ls; cat dir/sub/a"), "b\ndir\n0\n");
    f.run(&["redo"]).ok();
    for step in [3, 2, 1] {
        f.run(&["undo", "--from-step", &step.to_string()]).ok();
        assert!(tree(&f, "ws") == trees[step - 1], "from step {step}");
    }
    for step in [1, 2, 3] {
        f.run(&["redo"]).ok();
        assert!(tree(&f, "ws") == trees[step], "back to step {step}");
    }
}

#[test]
fn a_live_run_has_a_diff_and_a_file_that_stays_open_is_cut_at_each_step() {
    let (f, _upstream) = with_agent();
    f.host("head -c 5M /dev/zero >large");
    let mut agent = Agent::start(&f, &[]);
    agent.asks().try_to("exec 3>log 4>>large; echo one >&3; echo x >&4");
    let live = f.run(&["diff", "--", "log"]).ok().says("still going on").stdout;
    assert!(live.ends_with("+one\n"), "{live}");
    agent.asks().try_to("echo two >&3; echo y >&4");
    assert!(f.run(&["diff", "--step", "2"]).ok().stdout.ends_with(" one\n+two\n"));
    agent.end();
    let steps = steps(&f);
    assert_eq!([&steps[0]["overlaps"], &steps[1]["overlaps"]], [false, true]);
    f.run(&["undo", "--from-step", "2"]).refuses("undo_conflict", "large");
    f.run(&["undo", "--from-step", "2", "--skip-conflicts"]).ok();
    assert_eq!(f.host("cat log; tail -c 4 large"), "one\nx\ny\n");
    f.run(&["undo"]).ok();
    assert_eq!(f.host("ls; wc -c <large"), "large\n5242880\n");
}

#[test]
fn the_service_has_them_for_the_operator_alone() {
    let f = Fixture::new();
    let (_service, mut client) = f.serve();
    let (session, token) = client.bound_session(&f);
    let with = |more| crate::support::service::and(&session, more);
    client.call("run.start", with(json!({"command": ["sh", "-c", "echo 1 | tee a b"]})));
    client.call("run.wait", session.clone());
    assert_eq!(changes(&client.call("run.steps", session.clone())[0]), ["created a", "created b"]);
    let diff = client.call("run.diff", with(json!({"step": 1, "paths": ["b"]})));
    assert_eq!(listed(&diff, "files", &["path", "lines_added"]), ["b 1"]);
    for method in ["run.steps", "run.diff", "run.undo", "run.redo"] {
        assert_eq!(f.connect(&token).fails(method, session.clone()), "unauthorized");
    }
    for mistake in
        [json!({"step": 1}), json!({"paths": []}), json!({"from_step": 1, "last_turn": true})]
    {
        assert_eq!(client.fails("run.undo", with(mistake)), "invalid_arguments");
    }
    f.host("echo mine >b");
    assert_eq!(client.fails("run.undo", session.clone()), "undo_conflict");
    assert_eq!(client.call("run.undo", with(json!({"paths": ["a"]})))["removed"], json!(["a"]));
    assert_eq!(client.call("run.redo", session)["restored"], json!(["a"]));
}
