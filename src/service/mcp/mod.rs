//! MCP servers over the service's methods: the agent's tools or the operator's, never both.

pub mod http;
pub mod spill;
pub mod tools;

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use super::client::Client;
use super::rpc::MAX_MESSAGE;
use super::{Params, json};
use crate::error::{Code, Context, Result};
use spill::Spills;
use tools::{Set, Tool};

#[derive(Clone)]
pub struct Server {
    pub set: Set,
    pub client: Arc<Client>,
    /// `None` for a client that cannot read files, which gets every result inline.
    pub spills: Option<Arc<Spills>>,
}

impl Server {
    pub fn serve_stdio(self) -> Result<()> {
        let runtime = crate::runtime::event_loop().step("start the event loop")?;
        let served = runtime.block_on(async {
            let transport = AsyncRwTransport::new_server(tokio::io::stdin(), tokio::io::stdout());
            let running = self
                .serve(transport.with_max_line_length(MAX_MESSAGE))
                .await
                .map_err(std::io::Error::other)?;
            running.waiting().await.map_err(std::io::Error::other)
        });
        // A call that still waits for a run has no one left to answer.
        runtime.shutdown_background();
        served.map(drop).step("serve MCP")
    }

    fn call(
        &self,
        tool: &'static Tool,
        arguments: rmcp::model::JsonObject,
        ceiling: Option<String>,
    ) -> Result<String> {
        let spills = self.spills.as_deref();
        if let Some(spills) = spills
            && arguments.get("position").is_some_and(|position| position != 0)
        {
            spills.release(Some(tool.name));
        }
        let arguments = arguments.into_iter().filter(|(name, _)| name != "token");
        let params =
            arguments.map(|(name, value)| Ok((name, json(&value)?))).collect::<Result<_>>()?;
        let result = self.client.call(tool.method, Params(params), ceiling)?;
        spills.map_or(Ok(result.get().into()), |spills| spills.pass(tool.name, result.get()))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder().enable_tools().build();
        ServerConfig::new(capabilities)
            .with_server_info(Implementation::new("stockade", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let describe = |tool: &Tool| rmcp::model::Tool::new(tool.name, tool.about, tool.schema());
        Ok(ListToolsResult::with_all_items(self.set.tools().map(describe).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = self.set.tools().find(|tool| tool.name == request.name);
        let tool = tool
            .ok_or_else(|| ErrorData::invalid_params(Code::InvalidArguments.to_string(), None))?;
        let (server, ceiling) = (self.clone(), context.extensions.get().and_then(http::ceiling));
        let outcome = tokio::task::spawn_blocking(move || {
            server.call(tool, request.arguments.unwrap_or_default(), ceiling)
        });
        let result = match outcome
            .await
            .map_err(|error| ErrorData::internal_error(error.to_string(), None))?
        {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) if self.set == Set::Operator || error.code == Code::PayloadLineTooLong => {
                CallToolResult::error(vec![ContentBlock::text(format!(
                    "{error}\n{}",
                    error.remedy
                ))])
            }
            Err(error) => CallToolResult::error(vec![ContentBlock::text(error.code.to_string())]),
        };
        Ok(result.into())
    }
}
