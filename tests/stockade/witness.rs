//! What the gateway reads from the wire, and how the receipt reconciles it with the transcript.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::peer::{Peer, events, message, provider, reply};
use crate::support::records::{append, claude};
use crate::support::{Fixture, listed, problem_codes};

/// Serves each request's own body, a few bytes at a time.
fn echo() -> Peer {
    Peer::start(|request, out| {
        reply(out, "200 OK", "")?;
        request.body.chunks(7).try_for_each(|piece| out.write_all(piece))
    })
}

fn served(f: &Fixture, route: &str, body: &str) -> Value {
    f.write("ws/body", body);
    f.agent(&[], &format!("ROUTE={route} ask @body | cmp - body")).ok();
    f.receipt()
}

#[test]
fn each_protocol_is_read_streamed_and_whole() {
    let upstream = echo();
    let f = Fixture::with_endpoint(&upstream.url);
    let anthropic = json!({"type": "message", "id": "r", "model": "m", "usage":
        {"input_tokens": 1, "cache_read_input_tokens": 20, "output_tokens": 300, "output_tokens_details": {"thinking_tokens": 40}}});
    let mut opening = anthropic.clone();
    opening["usage"]["output_tokens"] = json!(1);
    let anthropic_events = [
        json!({"type": "message_start", "message": opening}),
        json!({"type": "message_delta", "usage": {"output_tokens": 300, "input_tokens": null}}),
        json!({"type": "message_stop"}),
    ];
    let response = json!({"id": "r", "model": "m", "error": null, "usage": {"input_tokens": 21, "output_tokens": 300,
        "input_tokens_details": {"cached_tokens": 20}, "output_tokens_details": {"reasoning_tokens": 40}}});
    let response_events = [
        json!({"type": "response.created", "response": {"id": "r", "model": "requested", "usage": null}}),
        json!({"type": "response.output_text.delta", "id": "other", "delta": "\"usage\""}),
        json!({"type": "response.completed", "response": response}),
    ];
    let chat = json!({"id": "r", "model": "m", "usage": {"prompt_tokens": 21, "completion_tokens": 300,
        "prompt_tokens_details": {"cached_tokens": 20}, "completion_tokens_details": {"reasoning_tokens": 40}}});
    let chat_events = [
        json!({"id": "", "model": ""}),
        json!({"id": "r", "model": "m", "usage": null}),
        chat.clone(),
    ];
    let gemini = json!({"responseId": "r", "modelVersion": "m", "candidates": [{"finishReason": "STOP"}], "usageMetadata":
        {"promptTokenCount": 21, "cachedContentTokenCount": 20, "candidatesTokenCount": 260, "thoughtsTokenCount": 40}});
    let gemini_events =
        [json!({"candidates": [{}], "usageMetadata": {"promptTokenCount": 21}}), gemini.clone()];
    let generate = "/v1beta/models/requested:streamGenerateContent";
    for (route, body) in [
        ("/v1/messages", anthropic.to_string()),
        ("/v1/messages", format!(": comment\nevent: ping\n\n{}", events(&anthropic_events))),
        ("/v1/responses", format!("{response:#}")),
        ("/v1/responses", events(&response_events)),
        ("/v1/chat/completions", chat.to_string()),
        ("/v1/chat/completions", events(&chat_events) + "data: [DONE]\n\n"),
        (generate, gemini.to_string()),
        (generate, json!(gemini_events).to_string()),
        (generate, events(&gemini_events).replace('\n', "\r\n")),
    ] {
        let receipt = served(&f, route, &body);
        let usage = json!({"responses": 1, "input": 1, "cache_read": 20, "cache_write": 0, "output": 300, "reasoning": 40});
        assert_eq!(
            receipt["models"],
            json!([{"name": "m", "source": "provider-response", "usage": usage}]),
            "{body}"
        );
        assert_eq!(receipt["usage"]["accuracy"], "exact", "{body}");
        assert_eq!(
            receipt["gateway"]["side_calls"],
            json!([{"id": "r", "model": "m", "usage": usage}])
        );
    }
}

#[test]
fn an_error_inside_a_stream_is_read() {
    let upstream = echo();
    let f = Fixture::with_endpoint(&upstream.url);
    let start =
        json!({"type": "message_start", "message": {"id": "r", "usage": {"input_tokens": 5}}});
    for stream in [
        vec![start, json!({"type": "error", "error": {"message": "overloaded"}})],
        vec![
            json!({"type": "response.failed", "response": {"id": "r", "error": {"message": "overloaded"}}}),
        ],
        vec![json!({"type": "error", "message": "overloaded"})],
        vec![json!({"error": {"code": 503, "message": "overloaded"}})],
    ] {
        let ending = &served(&f, "/v1/messages", &events(&stream))["ending"];
        assert_eq!(
            ending,
            &json!({"kind": "provider_error", "message": "overloaded", "http_status": null})
        );
    }
}

#[test]
fn the_transcript_is_checked_against_the_wire() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    let other_model = claude::block("a", "model-b", 100, 10, json!({"type": "text", "text": ""}));
    for (records, problems) in [
        (vec![claude::answer("a", 100, 10)], vec![]),
        (vec![claude::answer("a", 100, 11)], vec!["response_contradicted"]),
        (vec![claude::answer("a", 1, 10)], vec!["response_contradicted"]),
        (vec![other_model], vec!["response_contradicted"]),
        (
            vec![claude::answer("a", 100, 10), claude::answer("forged", 7, 7)],
            vec!["response_unwitnessed"],
        ),
    ] {
        f.agent(&[], &format!("ask a; ask 'side model-b'\n{}", append("$T", &records))).ok();
        let receipt = f.receipt();
        assert_eq!(problem_codes(&receipt), problems);
        assert_eq!(
            receipt["evidence"]["status"],
            if problems.is_empty() { "complete" } else { "altered" }
        );
        assert_eq!(
            (&receipt["usage"]["input"], &receipt["usage"]["output"]),
            (&json!(200), &json!(20))
        );
        assert_eq!(listed(&receipt, "models", &["name"]), ["model-a", "model-b"]);
        assert_eq!(listed(&receipt["gateway"], "side_calls", &["id", "model"]), ["side model-b"]);
    }
}

#[test]
fn without_the_wire_the_transcript_stands_and_the_receipt_says_why() {
    let (upstream, unknown) = (provider(), Peer::saying("<html>"));
    let record = append("$T", &[claude::answer("a", 7, 8)]);
    for (url, options, script, status, reason) in [
        (&upstream.url, &[][..], "", "unused", "no model request"),
        (&unknown.url, &[], "ask a", "unused", "no usage"),
        (&upstream.url, &["--gateway", "off"], "ask a", "off", "turned off"),
        (&upstream.url, &["--env", "CLAUDE_CODE_USE_BEDROCK=1"], "", "off", "signed"),
    ] {
        let f = Fixture::with_endpoint(url);
        f.agent(options, &format!("{script}\n{record}")).ok().says(reason);
        let receipt = f.receipt();
        assert_eq!(
            [&receipt["gateway"]["status"], &receipt["evidence"]["status"]],
            [status, "complete"]
        );
        assert_eq!(
            (&receipt["usage"]["input"], &receipt["models"][0]["source"]),
            (&json!(7), &json!("session-record"))
        );
        assert_eq!(receipt["readable_secrets"] == json!(["$ANTHROPIC_API_KEY"]), status == "off");
    }
}

#[test]
fn the_wires_figures_survive_a_killed_supervisor() {
    let upstream = Peer::start(|request, out| {
        let whole = message(str::from_utf8(&request.body).unwrap(), "model-a", 100, 10);
        let first = whole.split_inclusive("\n\n").next().unwrap();
        reply(out, "200 OK", if request.body == b"a" { &whole } else { first })?;
        if request.body == b"a" { Ok(()) } else { out.read(&mut [0]).map(drop) }
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.install_agent(&format!(
        "ask a >/dev/null\n{}ask b",
        append("$T", &[claude::answer("a", 100, 10)])
    ));
    let mut run = f.start(&["claude", "-p"]);
    assert!(run.line().contains("message_start"));
    run.signal(Signal::SIGKILL);
    run.finish();
    let receipt = f.receipt();
    let stated =
        ["responses", "input", "output", "accuracy"].map(|name| receipt["usage"][name].clone());
    assert_eq!(stated, [json!(2), json!(200), json!(11), json!("lower_bound")]);
    assert_eq!(
        [&receipt["ending"]["kind"], &receipt["evidence"]["status"]],
        ["killed", "complete"]
    );
}
