//! Loopback listeners that a test writes by hand: providers, web servers and proxies.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use tokio_rustls::rustls::{self, ServerConfig, ServerConnection, StreamOwned};

use super::Fixture;
use super::records::claude;

pub const KEY: &str = "dummy-real-key-0123456789-abcdefghij";

pub trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

#[derive(Clone, Debug)]
pub struct Request {
    /// The method and the target.
    pub line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|(known, _)| known == name).map_or("", |(_, value)| value)
    }

    fn read(stream: &mut dyn Duplex) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(1, stream);
        let head = input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let head: Vec<_> = head.collect();
        let (line, _) =
            head.first().and_then(|it| it.rsplit_once(' ')).ok_or(io::ErrorKind::UnexpectedEof)?;
        let headers = head.iter().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let mut request = Self { line: line.into(), headers, body: Vec::new() };
        while request.header("transfer-encoding") == "chunked" {
            let mut line = String::new();
            input.read_line(&mut line)?;
            let length = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
            input.by_ref().take(length).read_to_end(&mut request.body)?;
            input.read_line(&mut line)?;
            if length == 0 {
                return Ok(request);
            }
        }
        request.body.resize(request.header("content-length").parse().unwrap_or(0), 0);
        input.read_exact(&mut request.body).map(|()| request)
    }

    /// Passes the request on to a plain server, and its response back.
    pub fn relay(&self, url: &str, out: &mut dyn Duplex) -> io::Result<()> {
        let mut server = TcpStream::connect(url.trim_start_matches("http://"))?;
        let body = zstd::decode_all(&self.body[..]).unwrap_or(self.body.clone());
        write!(server, "{} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", self.line, body.len())?;
        server.write_all(&body)?;
        io::copy(&mut server, out).map(drop)
    }
}

pub struct Peer {
    pub port: u16,
    pub address: String,
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

pub trait Answer: Fn(&Request, &mut dyn Duplex) -> io::Result<()> + Send + Sync + 'static {}
impl<T: Fn(&Request, &mut dyn Duplex) -> io::Result<()> + Send + Sync + 'static> Answer for T {}

type Log<'a> = &'a dyn Fn(&mut dyn Duplex) -> io::Result<Request>;

impl Peer {
    fn listen(
        scheme: &str,
        serve: impl Fn(TcpStream, Log) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::new((serve, Arc::clone(&requests)));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let shared = Arc::clone(&shared);
                let log = |shared: &Mutex<Vec<_>>, request: &Request| {
                    shared.lock().unwrap().push(request.clone())
                };
                thread::spawn(move || {
                    shared.0(socket, &|stream| {
                        Request::read(stream).inspect(|it| log(&shared.1, it))
                    })
                });
            }
        });
        Self {
            port: address.port(),
            address: address.to_string(),
            url: format!("{scheme}://{address}"),
            requests,
        }
    }

    pub fn start(answer: impl Answer) -> Self {
        Self::listen("http", move |mut socket, read| answer(&read(&mut socket)?, &mut socket))
    }

    pub fn saying(text: &'static str) -> Self {
        Self::start(move |_, out| reply(out, "200 OK", text))
    }

    pub fn tls(identity: &Identity, answer: impl Answer) -> Self {
        let config = Arc::clone(&identity.config);
        Self::listen("https", move |socket, read| {
            let mut stream =
                StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            answer(&read(&mut stream)?, &mut stream)?;
            stream.conn.send_close_notify();
            stream.flush()
        })
    }

    /// A proxy that leads `target` to a peer, and refuses everything else.
    pub fn proxy(target: &str, to: &Peer) -> Self {
        Self::proxy_for_all(&[target], to)
    }

    pub fn proxy_for_all(targets: &[&str], to: &Peer) -> Self {
        let wanted: Vec<_> = targets.iter().map(|target| format!("CONNECT {target}")).collect();
        let to = to.address.clone();
        Self::listen("http", move |mut near, read| {
            if !wanted.contains(&read(&mut near)?.line) {
                return reply(&mut near, "403 Forbidden", "");
            }
            let mut far = TcpStream::connect(&to)?;
            near.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let (mut from, mut onward) = (near.try_clone()?, far.try_clone()?);
            thread::spawn(move || io::copy(&mut from, &mut onward));
            io::copy(&mut far, &mut near).and(near.shutdown(Shutdown::Both))
        })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn lines(&self) -> Vec<String> {
        self.requests().into_iter().map(|request| request.line).collect()
    }

    /// One header of each request.
    pub fn headers(&self, name: &str) -> Vec<String> {
        self.requests().iter().map(|request| request.header(name).into()).collect()
    }
}

/// A server's certificate, and the PEM that makes a client trust it.
pub struct Identity {
    config: Arc<ServerConfig>,
    pub trust: String,
}

impl Identity {
    /// Signed by an authority, or else self-signed and marked as one.
    pub fn of(name: &str, by_authority: bool) -> Self {
        Self::of_all(&[name], by_authority)
    }

    pub fn of_all(names: &[&str], by_authority: bool) -> Self {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let [own, authority] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap());
        let params = rcgen::CertificateParams::new(names).unwrap();
        let mut root = params.clone();
        root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        root.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let trusted = root.self_signed(&authority).unwrap();
        let (leaf, key) = match by_authority {
            true => (
                params.signed_by(&own, &rcgen::Issuer::new(root, authority)).unwrap(),
                own.serialize_der(),
            ),
            false => (trusted.clone(), authority.serialize_der()),
        };
        #[allow(deprecated)]
        let builder =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = builder.with_single_cert(vec![leaf.der().clone()], key.try_into().unwrap());
        Self { config: config.unwrap().into(), trust: trusted.pem() }
    }
}

/// `status` may go on with further header lines.
pub fn reply(out: &mut dyn Duplex, status: &str, body: impl AsRef<[u8]>) -> io::Result<()> {
    write!(out, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n")?;
    out.write_all(body.as_ref())
}

pub fn events(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

/// A response of Anthropic's, streamed.
pub fn message(id: &str, model: &str, input: u64, output: u64) -> String {
    events(&[
        json!({"type": "message_start", "message": {"id": id, "model": model, "usage": {"input_tokens": input, "output_tokens": 1}}}),
        json!({"type": "content_block_delta", "delta": {"text": format!("words of {model}")}}),
        json!({"type": "message_delta", "usage": {"output_tokens": output}}),
        json!({"type": "message_stop"}),
    ])
}

/// A provider whose response is 100 tokens in and 10 out, with the id and the model that the
/// request's body names.
pub fn provider() -> Peer {
    Peer::start(|request, out| {
        let body = String::from_utf8_lossy(&request.body);
        let (id, model) = body.split_once(' ').unwrap_or((&body, "model-a"));
        reply(out, "200 OK", message(id, model, 100, 10))
    })
}

impl Fixture {
    pub fn with_endpoint(url: &str) -> Self {
        let mut fixture = Self::new();
        fixture.set("ANTHROPIC_BASE_URL", url);
        fixture.set("ANTHROPIC_API_KEY", KEY);
        fixture
    }

    /// Runs a stand-in `claude`, whose `ask BODY [CURL ARGS]` sends a model request.
    pub fn agent(&self, options: &[&str], script: &str) -> super::Out {
        self.install_agent(script);
        self.run(&[options, &["claude", "-p"]].concat())
    }

    pub fn install_agent(&self, script: &str) {
        let ask = r#"ask() { curl -sN -H "x-api-key: $ANTHROPIC_API_KEY" --data-binary "$@" "$ANTHROPIC_BASE_URL${ROUTE:-/v1/messages}"; }
            status() { ask "$@" -o /dev/null -w '%{http_code}\n'; }"#;
        claude::stand_in(self, &format!("{ask}\n{script}"));
    }
}
