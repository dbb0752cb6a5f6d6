//! `context`: a session's JSON store, for the operator or for the agent inside the session.

use std::path::PathBuf;

use serde_json::value::RawValue;

use super::args::Target;
use super::output;
use crate::error::{Code, Context as _, Result};
use crate::input;
use crate::plan::host::Host;
use crate::service::client::Client;
use crate::service::rpc::MAX_MESSAGE;
use crate::service::{Params, Service};
use crate::session::context::ContextEntry;
use crate::text;

#[derive(clap::Args)]
pub struct Context {
    #[command(subcommand)]
    action: Action,
    /// A session's id or a unique prefix of one [default: the one that this runs in, or this workspace's latest]
    #[arg(long, global = true)]
    session: Option<String>,
    /// The workspace [default: the current directory]
    #[arg(short = 'C', global = true, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Print whole entries, as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a value; exit 1 if there is none
    Get(Name),
    /// Store a value
    Set {
        #[command(flatten)]
        name: Name,
        /// JSON, or `-` to read it from standard input
        #[arg(allow_negative_numbers = true)]
        value: String,
    },
    /// Delete an entry
    Delete(Name),
    /// List the entries
    List {
        /// Only those in this group
        namespace: Option<String>,
    },
    /// Delete every entry, also from a store that is damaged
    Clear,
}

fn value(given: String) -> Result<Box<RawValue>> {
    let given = match given == "-" {
        true => input::read_file_up_to(
            "/dev/stdin".as_ref(),
            Code::InvalidArguments,
            MAX_MESSAGE as u64,
        )?,
        false => given,
    };
    // A message is one line, and valid JSON has line ends only between its parts.
    let checked = serde_json::from_str::<&RawValue>(&given)
        .and_then(|it| RawValue::from_string(it.get().replace(['\r', '\n'], " ")));
    checked.map_err(|error| {
        Code::InvalidArguments.error(
            format!("the value is not JSON: {error}"),
            r#"Quote a text twice, as in '"done"'."#,
        )
    })
}

#[derive(clap::Args)]
struct Name {
    /// A group of entries
    namespace: String,
    /// The entry's name in its group
    key: String,
}

impl Context {
    pub fn execute(self, host: &Host) -> Result<u8> {
        let (client, session) = match Client::holder(host)? {
            Some(client) => (client, self.session),
            None => {
                let (session, _) =
                    Target { session: self.session, workspace: self.workspace }.find(host)?;
                (Client::Operator(Service::new(host)?.into()), Some(session.id.to_string()))
            }
        };
        let params =
            session.iter().try_fold(Params::default(), |params, id| params.with("session", id))?;
        let named = |Name { namespace, key }| {
            params.clone().with("namespace", &namespace)?.with("key", &key)
        };
        let (method, params) = match self.action {
            Action::Get(name) => ("get", named(name)?),
            Action::Set { name, value: given } => {
                ("set", named(name)?.with("value", &value(given)?)?)
            }
            Action::Delete(name) => ("delete", named(name)?),
            Action::List { namespace } => ("list", params.with("namespace", &namespace)?),
            Action::Clear => ("clear", params),
        };
        let result = client.call(&format!("context.{method}"), params, None)?;
        let result = result.get();
        match method {
            _ if self.json => output::json_text(&format!("{result}\n"))?,
            "get" if result != "null" => output::json_text(&format!(
                "{}\n",
                serde_json::from_str::<ContextEntry>(result).step("read the entry")?.value
            ))?,
            "delete" => output::lines([if result.contains("true") {
                "deleted"
            } else {
                "there was no such entry"
            }])?,
            "list" => {
                let row =
                    |it: ContextEntry| vec![it.namespace, it.key, text::clip(it.value.get(), 100)];
                output::table(
                    &serde_json::from_str::<Vec<ContextEntry>>(result)
                        .step("read the entries")?
                        .into_iter()
                        .map(row)
                        .collect::<Vec<_>>(),
                )?
            }
            _ => {}
        }
        Ok(u8::from(result == "null"))
    }
}
