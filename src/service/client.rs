//! Reaches the service's methods: inside a run through its socket, and elsewhere in this process.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::Deserialize;

use super::{Caller, Json, Params, Service};
use crate::error::{Code, Context, Error, Result};
use crate::plan::host::Host;
use stockade_keeper::protocol::{receive, send};

pub enum Client {
    Operator(std::sync::Arc<Service>),
    /// One session's token, and the socket to take it to, if not to this process's service.
    Holder {
        service: Box<Service>,
        socket: Option<PathBuf>,
        credentials: Params,
    },
}

impl Client {
    /// For the session that `STOCKADE_SESSION` and `STOCKADE_TOKEN` name, if they are set.
    pub fn holder(host: &Host) -> Result<Option<Self>> {
        let var = |name| host.var(name).map(|value| value.to_string_lossy());
        let Some(token) = var("STOCKADE_TOKEN") else { return Ok(None) };
        let credentials =
            Params::default().with("token", &token)?.with("session", &var("STOCKADE_SESSION"))?;
        let socket = host.var("STOCKADE_SOCKET").map(PathBuf::from);
        Ok(Some(Self::Holder { service: Service::new(host)?.into(), socket, credentials }))
    }

    pub fn call(&self, method: &str, params: Params, ceiling: Option<String>) -> Result<Json> {
        let (service, socket, params) = match self {
            Self::Operator(service) => {
                return service.call(&Caller::Operator(ceiling), method, &params, &|| true);
            }
            Self::Holder { service, socket, credentials } => (
                service,
                socket,
                Params(credentials.0.clone().into_iter().chain(params.0).collect()),
            ),
        };
        match socket {
            Some(socket) => remote(socket, method, &params),
            None => service
                .authenticate(&params)
                .and_then(|caller| service.call(&caller, method, &params, &|| true))
                .map_err(|error| bare(error.code)),
        }
    }
}

/// What a session's token is told: the code, and what that means in general.
fn bare(code: Code) -> Error {
    let what = match code {
        Code::Unauthorized => "the token does not allow that",
        Code::ContextQuota => "the context would be over its limit",
        Code::InvalidArguments => {
            "a name is blank, too long or has a control character, or a value is not strict JSON"
        }
        _ => "the call failed",
    };
    code.error(what, "The operator is told more.")
}

pub fn remote(path: &std::path::Path, method: &str, params: &Params) -> Result<Json> {
    #[derive(Deserialize)]
    struct Failure {
        message: Code,
    }
    let request = Params::default()
        .with("jsonrpc", &"2.0")?
        .with("id", &1)?
        .with("method", &method)?
        .with("params", params)?;
    let exchange = || {
        let socket = UnixStream::connect(path)?;
        // A message that is too long is answered before it has all been sent.
        let _ = send(&socket, &request);
        receive::<Params>(&mut BufReader::new(socket))
    };
    let mut response = exchange().step("reach the supervisor")?;
    match response.optional::<Failure>("error")? {
        Some(failure) => Err(bare(failure.message)),
        None => response.0.remove("result").ok_or_else(|| bare(Code::LaunchFailed)),
    }
}
