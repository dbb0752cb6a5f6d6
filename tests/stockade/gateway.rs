//! The gateway as a relay: routes, streaming, errors, encodings, TLS and proxies.

use std::io::Write;
use std::sync::{Mutex, mpsc};

use serde_json::json;

use crate::support::peer::{Identity, KEY, Peer, Request, message, provider, reply};
use crate::support::{Fixture, listed};

#[test]
fn the_key_goes_only_to_model_routes_and_only_for_the_token() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&format!("{}/base/", upstream.url));
    let script = r#"ROUTE='/v1/messages?beta=true' status one -H "anthropic-version: $ANTHROPIC_API_KEY" -H 'authorization: Bearer another'
        ROUTE=/v1/files status x
        ROUTE=/v1/messages/../../admin status x --path-as-is
        ANTHROPIC_API_KEY=guess status x
        ANTHROPIC_API_KEY= status x
        status x -H 'host: elsewhere.test'
        status x -H 'origin: http://page.test'
        status x -H 'upgrade: websocket'
        curl -s -o /dev/null -w '%{http_code}\n' --noproxy '' -x $ANTHROPIC_BASE_URL http://elsewhere.test/v1/messages"#;
    f.agent(&[], script).ok().prints("200\n404\n404\n401\n401\n403\n403\n426\n404");
    assert_eq!(upstream.lines(), ["POST /base/v1/messages?beta=true"]);
    let request = &upstream.requests()[0];
    let seen = ["x-api-key", "authorization", "host"].map(|name| request.header(name));
    assert_eq!(seen, [KEY, "", &upstream.address]);
    assert!(request.header("anthropic-version").starts_with("stockade-"));
}

#[test]
fn a_token_is_good_for_its_own_run_only() {
    let upstream = provider();
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&[], "echo $ANTHROPIC_API_KEY >old; status a").prints("200");
    f.agent(&[], "ANTHROPIC_API_KEY=$(cat old) status a").prints("401");
}

#[test]
fn each_event_arrives_before_the_next_is_sent_and_a_cancellation_goes_back() {
    let (cancelled, heard) = mpsc::channel();
    let upstream = Peer::start(move |_, out| {
        reply(
            out,
            "200 OK",
            message("a", "model-a", 100, 10).split_inclusive("\n\n").next().unwrap(),
        )?;
        // The second event never comes; this returns when the gateway hangs up.
        let _ = out.read(&mut [0]);
        cancelled.send(()).map_err(std::io::Error::other)
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.install_agent("exec 3< <(exec curl -sN -H \"x-api-key: $ANTHROPIC_API_KEY\" -d a $ANTHROPIC_BASE_URL/v1/messages)
        read -u 3 line; kill $!; echo \"$line\"; read");
    let mut run = f.start(&["claude", "-p"]);
    assert!(run.line().contains("message_start"));
    heard.recv().unwrap();
    run.send("\n");
    run.finish().ok();
    let usage = &f.receipt()["usage"];
    assert_eq!((&usage["input"], &usage["accuracy"]), (&json!(100), &json!("lower_bound")));
}

#[test]
fn errors_and_retry_headers_pass_without_the_key() {
    let upstream = Peer::start(|request, out| {
        let key = request.header("x-api-key");
        let status = format!("429 Too Many\r\nretry-after: 7\r\nx-quoted: {key}");
        reply(out, &status, json!({"error": {"message": format!("slow down, {key}")}}).to_string())
    });
    let f = Fixture::with_endpoint(&upstream.url);
    let out = f.agent(&[], "ask a -i; ask a; exit 1").exits(1);
    assert!(
        ["HTTP/1.1 429", "retry-after: 7", "slow down, stockade-"]
            .iter()
            .all(|it| out.stdout.contains(it))
    );
    let receipt = f.receipt();
    assert!(!format!("{out:?}{receipt}").contains(KEY));
    assert_eq!(listed(&receipt["gateway"], "errors", &["http_status", "count"]), ["429 2"]);
    assert_eq!(
        (&receipt["ending"]["kind"], &receipt["ending"]["http_status"]),
        (&json!("provider_error"), &json!(429))
    );
    assert_eq!(
        (&receipt["usage"]["responses"], &receipt["usage"]["accuracy"]),
        (&json!(0), &json!("exact"))
    );
}

#[test]
fn a_bad_upstream_is_an_ordinary_error_and_a_true_ending() {
    // Bound and never listening, so that no other test can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let garbage = Peer::start(|_, out| out.write_all(b"\0\x01 not http\r\n\r\n"));
    let silent = Peer::start(|_, out| out.read(&mut [0]).map(drop));
    let endless = Peer::start(|_, out| {
        out.write_all(b"HTTP/1.1 200 OK\r\nx: ")?;
        loop {
            out.write_all(&[b'x'; 4096])?;
        }
    });
    for (url, status, accuracy) in [
        (format!("http://{}", closed.local_addr().unwrap()), 502, "exact"),
        (garbage.url.replace("http", "https"), 502, "exact"),
        (garbage.url, 502, "lower_bound"),
        (endless.url, 502, "lower_bound"),
        (silent.url, 504, "lower_bound"),
    ] {
        let mut f = Fixture::with_endpoint(&url);
        f.write("ca.pem", Identity::of("a.test", true).trust);
        f.set("SSL_CERT_FILE", f.at("ca.pem"));
        let patience = if status == 504 { "0.2s" } else { "1m" };
        f.agent(&["--model-timeout", patience], "status a; exit 1")
            .exits(1)
            .prints(&status.to_string());
        let receipt = f.receipt();
        let stated = [
            &receipt["ending"]["kind"],
            &receipt["ending"]["http_status"],
            &receipt["usage"]["accuracy"],
        ];
        assert_eq!(stated, [&json!("provider_error"), &json!(status), &json!(accuracy)], "{url}");
    }
}

#[test]
fn a_stream_that_stalls_is_cut_and_one_with_a_huge_event_passes_whole() {
    let upstream = Peer::start(|request, out| {
        reply(out, "200 OK", "data: ")?;
        if request.body == b"stall" {
            return out.read(&mut [0]).map(drop);
        }
        out.write_all(&vec![b'x'; 20 << 20])?;
        write!(out, "\n\n{}", message("a", "model-a", 100, 10))
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&["--model-timeout", "1s"], "ask stall").exits(18).says("the response stalled");
    let length = (20 << 20) + 8 + message("a", "model-a", 100, 10).len();
    f.agent(&[], "ask huge | wc -c").ok().prints(&length.to_string());
    assert_eq!(f.receipt()["usage"]["output"], 10);
}

#[test]
fn compressed_bodies_are_read_and_requests_pass_unchanged() {
    let plain = message("a", "model-a", 100, 10);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    gzip.write_all(plain.as_bytes()).and(deflate.write_all(plain.as_bytes())).unwrap();
    let zstd = zstd::encode_all(plain.as_bytes(), 1).unwrap();
    let bodies = [
        ("gzip", gzip.finish().unwrap()),
        ("deflate", deflate.finish().unwrap()),
        ("zstd", zstd.clone()),
    ];
    let bodies = Mutex::new(bodies.into_iter());
    let upstream = Peer::start(move |_, out| {
        let (name, body) = bodies.lock().unwrap().next().unwrap();
        reply(out, &format!("200 OK\r\ncontent-encoding: {name}"), body)
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.write("ws/body", &zstd);
    f.agent(&[], "for n in 1 2 3; do ask @body -H 'content-encoding: zstd'; done")
        .prints(plain.repeat(3).trim_end());
    assert!(
        upstream
            .requests()
            .iter()
            .all(|it| it.body == zstd && it.header("content-encoding") == "zstd")
    );
    assert_eq!(f.receipt()["usage"]["output"], 30);
}

#[test]
fn tls_is_verified_against_the_named_certificates() {
    for (name, by_authority, trusted, status) in [
        ("127.0.0.1", true, true, "200"),
        ("127.0.0.1", false, true, "200"),
        ("127.0.0.1", true, false, "502"),
        ("127.0.0.1", false, false, "502"),
        ("other.test", true, true, "502"),
        ("other.test", false, true, "502"),
    ] {
        let identity = Identity::of(name, by_authority);
        let upstream = Peer::tls(&identity, |_, out| reply(out, "200 OK", message("a", "m", 1, 2)));
        let mut f = Fixture::with_endpoint(&upstream.url);
        f.write("ca.pem", if trusted { identity.trust } else { Identity::of(name, true).trust });
        f.set("SSL_CERT_FILE", f.at("ca.pem"));
        f.agent(&[], "status a").prints(status);
        assert_eq!(upstream.requests().len(), usize::from(status == "200"));
        let errors = f.receipt()["gateway"]["errors"].to_string();
        assert_eq!(errors.contains("certificate"), status == "502", "{errors}");
    }
}

#[test]
fn the_callers_proxy_is_used_unless_no_proxy_names_the_endpoint() {
    let identity = Identity::of("model.test", true);
    let upstream = Peer::tls(&identity, |_, out| reply(out, "200 OK", message("a", "m", 1, 2)));
    let proxy = Peer::proxy("model.test:443", &upstream);
    let mut f = Fixture::with_endpoint("https://model.test");
    f.write("ca.pem", identity.trust);
    f.set("NODE_EXTRA_CA_CERTS", f.at("ca.pem"));
    f.set("HTTPS_PROXY", format!("http://me:p%40ss@{}", proxy.address));
    f.agent(&[], "status a").prints("200");
    assert_eq!(proxy.headers("proxy-authorization"), ["Basic bWU6cEBzcw=="]);
    assert_eq!(
        (proxy.headers("x-api-key"), upstream.headers("x-api-key")),
        (vec!["".into()], vec![KEY.into()])
    );

    let (plain, forwarder) = (provider(), provider());
    f.set("ANTHROPIC_BASE_URL", &plain.url);
    f.set("HTTP_PROXY", &forwarder.address);
    for no_proxy in ["other.test", ".other.test, 127.0.0.0/8"] {
        f.set("NO_PROXY", no_proxy);
        f.agent(&[], "status a").prints("200");
    }
    assert_eq!(forwarder.lines(), [format!("POST {}/v1/messages", plain.url)]);
    assert_eq!(plain.lines(), ["POST /v1/messages"]);
}

#[test]
fn an_endpoint_or_proxy_that_cannot_be_used_is_refused_at_launch() {
    for (name, value, detail) in [
        ("ANTHROPIC_BASE_URL", "model.test", "neither http"),
        ("ANTHROPIC_BASE_URL", "http://model.test:99999", "endpoint cannot be used"),
        ("ANTHROPIC_BASE_URL", "http://me:hidden@model.test", "password"),
        ("HTTPS_PROXY", "socks4://me:hidden@127.0.0.1:1", "proxy"),
        ("SSL_CERT_FILE", "/dev/null", "no certificate"),
    ] {
        let mut f = Fixture::with_endpoint("https://model.test");
        f.set(name, value);
        assert!(
            !f.agent(&[], "true").refuses("invalid_arguments", detail).stderr.contains("hidden")
        );
        assert_eq!(f.sessions(), 0);
    }
}

#[test]
fn a_request_that_meets_a_closed_idle_connection_is_sent_again() {
    // Each connection is offered for reuse, and closed at the first byte of the next request.
    let upstream = Peer::start(|request, out| {
        let body = message(&String::from_utf8_lossy(&request.body), "m", 100, 10);
        write!(out, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
        out.read(&mut [0]).map(drop)
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&[], "for n in $(seq 20); do status $n; done | uniq -c | xargs").prints("20 200");
    let receipt = f.receipt();
    assert_eq!(
        (&receipt["usage"]["input"], &receipt["usage"]["accuracy"]),
        (&json!(2000), &json!("exact"))
    );
    assert_eq!((&receipt["gateway"]["errors"], upstream.requests().len()), (&json!([]), 20));
}

#[test]
fn a_request_that_the_provider_worked_on_is_not_sent_again() {
    let upstream = Peer::start(|_, out| {
        let body = message("a", "m", 100, 10);
        write!(out, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
        Request::read(out).map(|_| std::thread::sleep(std::time::Duration::from_millis(1100)))
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&[], "status a; status b").prints("200\n502");
    assert_eq!(f.receipt()["usage"]["accuracy"], "lower_bound");
}

#[test]
fn errors_past_those_listed_are_counted() {
    let upstream = Peer::start(|request, out| {
        reply(out, "500 Error", json!({"error": request.line}).to_string())
    });
    let f = Fixture::with_endpoint(&upstream.url);
    f.agent(&[], "ROUTE='/v1/messages?n=[1-130]' ask a >/dev/null").ok();
    let report = &f.receipt()["gateway"];
    assert_eq!(
        (listed(report, "errors", &["count"]).len(), &report["errors_omitted"]),
        (100, &json!(30))
    );
}

#[test]
fn a_key_is_taken_out_wherever_the_chunks_split_it() {
    let upstream = Peer::start(|request, out| {
        write!(out, "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")?;
        let key = request.header("x-api-key");
        let splits = (1..key.len()).flat_map(|at| ["<", &key[..at], &key[at..], ">\n"]);
        for chunk in splits.chain([&key[..5], ""]) {
            write!(out, "{:x}\r\n{chunk}\r\n", chunk.len())?;
        }
        Ok(())
    });
    let f = Fixture::with_endpoint(&upstream.url);
    let script = "ask a | sed s/$ANTHROPIC_API_KEY/token/ | uniq -c | xargs";
    f.agent(&[], script).prints(&format!("{} <token> 1 {}", KEY.len() - 1, &KEY[..5]));
}
