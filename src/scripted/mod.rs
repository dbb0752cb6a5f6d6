//! A scripted model on loopback, which the real CLIs accept. It serves the demo and the tests,
//! keeps the true totals of what it served, and refuses everything when used as a proxy.

mod anthropic;
mod chat;
mod gemini;
mod openai;
mod script;

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::channel::Channel;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use crate::error::{Context, Result};
use crate::receipt::usage::{Counts, Tokens};
use script::Step;

pub const SERVED_MODEL: &str = "scripted-model";
const MAX_REQUEST: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// The port [default: any free one]
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// The model that answers, whichever was requested
    #[arg(long, default_value = SERVED_MODEL)]
    served_model: String,
    /// A JSON list of steps, for prompts that hold no script of their own
    #[arg(long, default_value = "[]")]
    script: String,
}

#[derive(Default)]
struct Server {
    key: Option<&'static str>,
    served_model: String,
    default_steps: Vec<Step>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    served: Served,
    responses: u64,
    attempts: HashMap<String, u32>,
    is_delaying: bool,
    /// The latest request that offered tools. Only a [`Background`] model keeps it.
    last_turn: String,
}

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Served {
    pub usage: Counts,
    /// The part of the usage that answered requests with no tools, such as for a title.
    pub side_calls: Counts,
    pub tool_calls: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Api {
    Anthropic,
    Responses,
    Compaction,
    Chat,
    Gemini { streams: bool },
}

/// One model response, before it is put in an API's form.
struct Reply {
    id: String,
    model: String,
    tokens: Tokens,
    step: Step,
}

type Body = Channel<Bytes>;

/// Prints the server's address, then serves until the process is ended.
pub fn serve(options: Options) -> Result<()> {
    let default_steps = serde_json::from_str(&options.script).step("read --script")?;
    let server = Server { served_model: options.served_model, default_steps, ..Server::default() };
    let served = TcpListener::bind(("127.0.0.1", options.port)).and_then(|listener| {
        writeln!(io::stdout(), "http://{}", listener.local_addr()?)?;
        accept(listener, Arc::new(server))
    });
    served.step("serve the scripted model")
}

fn accept(listener: TcpListener, server: Arc<Server>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    crate::runtime::event_loop()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let (socket, _) = listener.accept().await?;
            socket.set_nodelay(true)?;
            let server = Arc::clone(&server);
            let service = hyper::service::service_fn(move |request| {
                let server = Arc::clone(&server);
                async move { Ok::<_, Infallible>(server.route(request).await) }
            });
            let mut http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.keep_alive(false).serve_connection(TokioIo::new(socket), service));
        }
    })
}

/// The model on a thread of this process, where it answers only requests that hold its key.
pub struct Background {
    pub address: SocketAddr,
    server: Arc<Server>,
}

impl Background {
    pub fn start(key: &'static str) -> io::Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", 0))?;
        let server =
            Server { served_model: SERVED_MODEL.into(), key: Some(key), ..Server::default() };
        let (address, server) = (listener.local_addr()?, Arc::new(server));
        let shared = Arc::clone(&server);
        std::thread::Builder::new().spawn(move || accept(listener, shared))?;
        Ok(Self { address, server })
    }

    /// What was served since the last call.
    pub fn take_served(&self) -> Served {
        std::mem::take(&mut self.server.progress().served)
    }

    /// Whether the latest request that offered tools holds this text.
    pub fn was_told(&self, text: &str) -> bool {
        self.server.progress().last_turn.contains(text)
    }

    /// Whether a request has come to a step with a delay.
    pub fn is_delaying(&self) -> bool {
        self.server.progress().is_delaying
    }
}

impl Served {
    pub fn plus(mut self, more: Self) -> Self {
        self.usage.add(more.usage);
        self.side_calls.add(more.side_calls);
        Self { tool_calls: self.tool_calls + more.tool_calls, ..self }
    }
}

impl Server {
    fn progress(&self) -> std::sync::MutexGuard<'_, Progress> {
        stockade_keeper::sys::lock(&self.progress)
    }

    async fn route(&self, request: Request<Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        if head.uri.authority().is_some() {
            return failure(403, "this proxy refuses everything");
        } else if head.headers.contains_key("upgrade") {
            return failure(426, "only HTTP is spoken here");
        } else if path == "/totals" {
            return whole(200, &json!(self.progress().served));
        }
        let body = Limited::new(body, MAX_REQUEST).collect().await.map(|body| body.to_bytes());
        let body = body.ok().and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
        let action =
            if head.method == Method::POST { path.rsplit(['/', ':']).next() } else { None };
        let api = match action {
            Some("count_tokens") => return whole(200, &json!({"input_tokens": 1000})),
            Some("countTokens") => return whole(200, &json!({"totalTokens": 1000})),
            Some("messages") => Api::Anthropic,
            Some("responses") => Api::Responses,
            Some("compact") => Api::Compaction,
            Some("completions") => Api::Chat,
            Some("generateContent") => Api::Gemini { streams: false },
            Some("streamGenerateContent") => Api::Gemini { streams: true },
            _ => return failure(404, "there is no such route"),
        };
        let holds =
            |key: &str| head.headers.values().any(|it| it.as_bytes().ends_with(key.as_bytes()));
        match body {
            _ if !self.key.is_none_or(holds) => failure(401, "the request does not hold the key"),
            Some(body) => self.answer(api, &body).await,
            None => failure(400, "the body is not plain JSON"),
        }
    }

    async fn answer(&self, api: Api, request: &Value) -> Response<Body> {
        let tools = script::tools(request);
        let is_side_call = tools.is_empty() || api == Api::Compaction;
        if self.key.is_some() && !is_side_call {
            self.progress().last_turn = request.to_string();
        }
        let (step, key) = match is_side_call {
            true => (Step::default(), String::new()),
            false => script::current(request, &self.default_steps),
        };
        let attempt =
            *self.progress().attempts.entry(key).and_modify(|count| *count += 1).or_insert(1);
        let step = if step.once && attempt > 1 { Step::default() } else { step };
        self.progress().is_delaying |= step.delay_ms > 0;
        tokio::time::sleep(Duration::from_millis(step.delay_ms)).await;
        if step.times.is_none_or(|times| attempt <= times) {
            if let Some(status) = step.http_error {
                return failure(status, &format!("scripted error {status}"));
            } else if let Some(code) = &step.failed {
                return stream(&openai::failed(code, &self.served_model));
            }
        }
        let cut = step.cut && attempt == 1;
        let reply = self.reply(step, api, is_side_call);
        let (whole_reply, events) = match api {
            Api::Anthropic => anthropic::render(&reply),
            Api::Responses => openai::render(&reply, &tools),
            Api::Compaction => return whole(200, &openai::compaction(&reply)),
            Api::Chat => chat::render(&reply, &tools),
            Api::Gemini { .. } => gemini::render(&reply, &tools),
        };
        if request["stream"] != true && api != (Api::Gemini { streams: true }) {
            return whole(200, &whole_reply);
        }
        // Where events have no type, the first holds all of the content.
        let ends_content = |event: &Value| {
            let kind = event["type"].as_str();
            matches!(kind, None | Some("content_block_stop" | "response.output_item.done"))
        };
        let kept = match events.iter().position(ends_content) {
            Some(at) if cut => at + 1,
            _ => events.len(),
        };
        stream(&events[..kept])
    }

    /// Each response's counts differ from every other's, so that one counted twice never adds up.
    fn reply(&self, step: Step, api: Api, is_side_call: bool) -> Reply {
        let mut progress = self.progress();
        progress.responses += 1;
        let n = progress.responses;
        let tokens = step.tokens.unwrap_or(Tokens {
            input: 100 + n,
            cache_read: 1000 + n,
            cache_write: if matches!(api, Api::Anthropic | Api::Responses) { 200 + n } else { 0 },
            output: 20 + n,
            reasoning: if api == Api::Anthropic { 0 } else { 5 },
        });
        progress.served.usage.add(Counts { responses: 1, tokens });
        for _ in anthropic::calls_beside(&step) {
            progress.served.usage.add(Counts { responses: 0, tokens: anthropic::BESIDE });
        }
        if is_side_call {
            progress.served.side_calls.add(Counts { responses: 1, tokens });
        }
        progress.served.tool_calls += u64::from(step.shell.is_some() || step.tool.is_some());
        let model = step.model.clone().unwrap_or(self.served_model.clone());
        let id = crate::text::hex(&crate::random::bytes::<10>().unwrap_or_default());
        Reply { id, model, tokens, step }
    }
}

fn stream(events: &[Value]) -> Response<Body> {
    let frames = events.iter().map(|event| match (event["type"].as_str(), event) {
        (Some(kind), _) => format!("event: {kind}\ndata: {event}\n\n"),
        (None, Value::String(word)) => format!("data: {word}\n\n"),
        (None, _) => format!("data: {event}\n\n"),
    });
    respond(200, "text/event-stream", frames.collect())
}

fn failure(status: u16, message: &str) -> Response<Body> {
    let kind = match status {
        400 => "invalid_request_error",
        401 => "authentication_error",
        429 => "rate_limit_error",
        _ => "api_error",
    };
    whole(status, &json!({"type": "error", "error": {"type": kind, "message": message}}))
}

fn whole(status: u16, body: &Value) -> Response<Body> {
    respond(status, "application/json", vec![body.to_string()])
}

fn respond(status: u16, content_type: &'static str, frames: Vec<String>) -> Response<Body> {
    let (mut sender, body) = Channel::new(1);
    tokio::spawn(async move {
        for frame in frames {
            sender.send_data(frame.into()).await.ok()?;
        }
        Some(())
    });
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
        .headers_mut()
        .insert("content-type", hyper::header::HeaderValue::from_static(content_type));
    response
}
