//! `stockade serve`, and a client that speaks to it line by line.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::records::with;
use super::{Fixture, Running, eventually, text};

pub struct Client {
    pub socket: BufReader<UnixStream>,
    pub token: String,
}

impl Fixture {
    pub fn serve(&self) -> (Running, Client) {
        let service = self.start(&["serve", "--socket", &self.at("socket")]);
        eventually("the service listens", || UnixStream::connect(self.path("socket")).is_ok());
        (service, self.connect(&self.read("state/operator.token")))
    }

    pub fn connect(&self, token: &str) -> Client {
        Client {
            socket: BufReader::new(UnixStream::connect(self.path("socket")).unwrap()),
            token: token.into(),
        }
    }
}

impl Client {
    /// `Null` once the service is gone.
    pub fn receive(&mut self) -> Value {
        let mut line = String::new();
        let _ = self.socket.read_line(&mut line);
        serde_json::from_str(&line).unwrap_or_default()
    }

    pub fn exchange(&mut self, line: &str) -> Value {
        let _ = self.socket.get_ref().write_all(format!("{line}\n").as_bytes());
        self.receive()
    }

    pub fn request(&self, method: &str, params: Value) -> String {
        json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": with(params, json!({"token": self.token}))}).to_string()
    }

    pub fn respond(&mut self, method: &str, params: Value) -> Value {
        self.exchange(&self.request(method, params))
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        let response = self.respond(method, params);
        response.get("result").unwrap_or_else(|| panic!("{method}: {response}")).clone()
    }

    /// The code of the error that a call must give.
    #[track_caller]
    pub fn fails(&mut self, method: &str, params: Value) -> String {
        text(&self.respond(method, params)["error"]["message"]).into()
    }

    /// A session that may write the fixture's workspace: its params, and its token.
    pub fn bound_session(&mut self, f: &Fixture) -> (Value, String) {
        let created = self.call("session.create", json!({}));
        let session = json!({"session": created["session"]});
        let contract = json!({"execution_root": f.at("ws"), "allowed_prefixes": ["."]});
        self.call("contract.bind", and(&session, json!({"contract": contract})));
        (session, text(&created["token"]).into())
    }
}

pub fn and(params: &Value, more: Value) -> Value {
    with(params.clone(), more)
}
