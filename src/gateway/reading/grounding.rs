//! Gemini's searches. Google bills each distinct query that is not empty, however many candidates
//! or pieces of a stream repeat it.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::MAX_NAME;
use crate::gateway::prices::Terms;
use crate::text;

const MAX_QUERIES: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Candidate {
    grounding_metadata: Metadata,
    content: Content,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    web_search_queries: Vec<String>,
    grounding_chunks: Vec<Source>,
}

#[derive(Deserialize)]
struct Source {
    maps: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Content {
    parts: Vec<Part>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Part {
    tool_call: Option<ToolCall>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ToolCall {
    tool_type: String,
    args: Arguments,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    queries: Vec<String>,
}

#[derive(Default)]
pub struct Grounding {
    called: BTreeSet<String>,
    /// The metadata repeats the calls' queries in other words, so it counts only if there are none.
    listed: BTreeSet<String>,
}

fn add(known: &mut BTreeSet<String>, queries: &[String]) {
    for query in queries.iter().filter(|query| !query.is_empty()) {
        if known.len() < MAX_QUERIES {
            known.insert(text::clip(query, MAX_NAME));
        }
    }
}

impl Grounding {
    pub fn take(&mut self, candidates: &RawValue, terms: &mut Terms) {
        let Ok(candidates) = serde_json::from_str::<Vec<Candidate>>(candidates.get()) else {
            return;
        };
        for Candidate { grounding_metadata: metadata, content } in candidates {
            add(&mut self.listed, &metadata.web_search_queries);
            for call in content.parts.into_iter().filter_map(|part| part.tool_call) {
                if call.tool_type.starts_with("GOOGLE_SEARCH") {
                    add(&mut self.called, &call.args.queries);
                }
            }
            if metadata.grounding_chunks.iter().any(|source| source.maps.is_some()) {
                terms.paid_tool = Some("google_maps".into());
            }
        }
        let queries = if self.called.is_empty() { &self.listed } else { &self.called };
        terms.searches = queries.len() as u64;
        terms.is_grounding = !queries.is_empty();
    }
}
