//! The scripted model, and a fixture whose real CLIs can reach it and nothing else.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use super::{Fixture, Running, Who, tools};

const COUNTS: [&str; 6] =
    ["responses", "input", "cache_read", "cache_write", "output", "reasoning"];

pub struct Model {
    _server: Running,
    pub url: String,
    /// The totals that earlier receipts have accounted for.
    settled: Value,
}

impl Model {
    pub fn start(who: Who) -> (Fixture, Self) {
        let mut command = Command::new(tools::stockade());
        command.arg("scripted-model").env_clear();
        let mut server = Running::of(command);
        let url = server.line();
        let mut fixture = Fixture::of(who);
        fixture.prepend_path(&tools::node().parent().unwrap().display().to_string());
        fixture.prepend_path(&tools::clis().join(".bin").display().to_string());
        for name in ["ANTHROPIC_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
            fixture.set(name, &url);
        }
        for (name, value) in [
            ("NO_PROXY", "127.0.0.1"),
            ("TERM", "xterm-256color"),
            // Otherwise Claude Code runs its commands in zsh wherever that is installed.
            ("SHELL", "/bin/bash"),
            ("ANTHROPIC_API_KEY", "dummy-anthropic-key-0123456789"),
            ("SCRIPTED_KEY", "dummy-codex-key-0123456789"),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
            ("CLAUDE_CODE_MAX_RETRIES", "1"),
        ] {
            fixture.set(name, value);
        }
        let config = format!(
            "model_provider = 'scripted'\nanalytics.enabled = false\nfeatures.plugins = false\n\
             [model_providers.scripted]\nname = 'scripted'\nbase_url = '{url}/v1'\nenv_key = 'SCRIPTED_KEY'\n\
             wire_api = 'responses'\nrequest_max_retries = 0\nstream_max_retries = 1\n"
        );
        fixture.write("home/.codex/config.toml", config);
        fixture.host("git init -q");
        (fixture, Self { _server: server, url, settled: Value::Null })
    }

    /// What was served since the last call.
    pub fn served(&mut self) -> Value {
        let mut socket = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        socket.write_all(b"GET /totals HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        let totals: Value = serde_json::from_str(reply.split_once("\r\n\r\n").unwrap().1).unwrap();
        let before = std::mem::replace(&mut self.settled, totals.clone());
        let growth = |pointer: &str| {
            let count =
                |totals: &Value| totals.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
            count(&totals) - count(&before)
        };
        let mut served = json!({"tool_calls": growth("/tool_calls")});
        COUNTS.iter().for_each(|name| served[name] = growth(&format!("/usage/{name}")).into());
        served
    }

    /// Asserts that the receipt's figures are exactly what was served since the last call.
    #[track_caller]
    pub fn agrees_with(&mut self, receipt: &Value) {
        let mut served = self.served();
        let mut stated = json!({"tool_calls": receipt["tool_calls"]});
        COUNTS.iter().for_each(|name| stated[name] = receipt["usage"][name].clone());
        if receipt["usage"]["side_calls"] == "included" {
            assert!(stated["responses"].take().as_u64() < served["responses"].take().as_u64());
        }
        assert_eq!(stated, served, "{receipt:#}");
    }
}

/// A prompt that makes the model take these steps.
pub fn script(steps: Value) -> String {
    format!("SCRIPT: {steps}")
}
