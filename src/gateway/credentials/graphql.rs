//! Checks a GraphQL request: any query passes, and only the listed mutations.

use graphql_parser::query::{Definition, OperationDefinition, Selection, parse_query};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::clip;

const MAX_QUERY: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    query: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    variables: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    operation_name: Option<String>,
}

/// Returns the body to send. It is written out again, so that the server sees only what was judged.
pub fn check(body: &[u8], mutations: &[String]) -> Result<Vec<u8>, String> {
    let unreadable = || "it is not one GraphQL request that can be checked".to_owned();
    let request: Request = serde_json::from_slice(body).map_err(|_| unreadable())?;
    if request.query.len() > MAX_QUERY || has_doubtful_text(&request.query) {
        return Err(unreadable());
    }
    let document = parse_query::<&str>(&request.query).map_err(|_| unreadable())?;
    for definition in &document.definitions {
        let selections = match definition {
            Definition::Operation(OperationDefinition::Mutation(it)) => &it.selection_set.items,
            Definition::Operation(OperationDefinition::Subscription(_)) => return Err(unreadable()),
            _ => continue,
        };
        for selection in selections {
            let Selection::Field(field) = selection else { return Err(unreadable()) };
            if !mutations.iter().any(|allowed| allowed == field.name) {
                return Err(format!("the mutation `{}` is not allowed", clip(field.name, 100)));
            }
        }
    }
    serde_json::to_vec(&request).map_err(|_| unreadable())
}

/// Parsers differ on where a block string or a comment with such characters ends, so one could hide
/// a mutation that the server sees.
fn has_doubtful_text(query: &str) -> bool {
    let may_end_line = |letter: char| {
        letter.is_control() && !"\n\t".contains(letter) || "\u{2028}\u{2029}".contains(letter)
    };
    query.contains("\"\"\"") || query.replace("\r\n", "\n").contains(may_end_line)
}
