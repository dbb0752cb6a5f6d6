//! Reads the counts in any protocol's usage, and what it says of their price.

use serde_json::Value;

use crate::gateway::prices::Terms;
use crate::receipt::usage::Tokens;
use crate::text;

/// What providers call their ordinary tier, speed and region.
const STANDARD: [&str; 9] = [
    "",
    "auto",
    "default",
    "standard",
    "on_demand",
    "unspecified",
    "traffic_type_unspecified",
    "global",
    "not_available",
];
const MAX_TERM: usize = 40;

fn first(usage: &Value, pointers: &[&str]) -> Option<u64> {
    pointers.iter().find_map(|it| usage.pointer(it)?.as_u64())
}

/// Anthropic leaves out the counts that are as they were `before`.
pub fn tokens(usage: &Value, before: Tokens) -> Option<Tokens> {
    if usage["promptTokenCount"].is_u64() {
        Some(gemini(usage))
    } else if usage["prompt_tokens"].is_u64() && usage.get("input_tokens").is_none() {
        openai(usage, "prompt", "completion")
    } else if usage["input_tokens_details"].is_object() {
        openai(usage, "input", "output")
    } else {
        anthropic(usage, before)
    }
}

fn gemini(usage: &Value) -> Tokens {
    let count = |name: &str| usage[name].as_u64().unwrap_or(0);
    let prompt = count("promptTokenCount").saturating_add(count("toolUsePromptTokenCount"));
    let (cache_read, reasoning) = (count("cachedContentTokenCount"), count("thoughtsTokenCount"));
    Tokens {
        input: prompt.saturating_sub(cache_read),
        cache_read,
        cache_write: 0,
        output: count("candidatesTokenCount").saturating_add(reasoning),
        reasoning,
    }
}

/// Chat completions and the Responses API differ only in their words for the two directions.
fn openai(usage: &Value, inward: &str, outward: &str) -> Option<Tokens> {
    let prompt = usage[format!("{inward}_tokens")].as_u64()?;
    let mut output = usage[format!("{outward}_tokens")].as_u64()?;
    let details = &usage[format!("{inward}_tokens_details")];
    let cache_read = first(details, &["/cached_tokens"])
        .or(first(usage, &["/prompt_cache_hit_tokens", "/cached_tokens"]))
        .unwrap_or(0);
    let cache_write = first(details, &["/cache_write_tokens", "/cache_creation_input_tokens"])
        .or(first(usage, &["/cache_creation_input_tokens"]))
        .unwrap_or(0);
    let cached = cache_read.saturating_add(cache_write);
    let mut input = prompt.saturating_sub(cached);
    let stated = usage[format!("{outward}_tokens_details")]["reasoning_tokens"].as_u64();
    let mut reasoning = stated.unwrap_or(0);

    // Some providers count reasoning or the cache apart, which shows in a total that is larger.
    let total = usage["total_tokens"].as_u64();
    let excess = total.unwrap_or(0).saturating_sub(prompt.saturating_add(output));
    if excess > 0 && excess == cached && excess != reasoning {
        input = prompt;
    } else if excess > 0 {
        output = output.saturating_add(excess);
        reasoning = stated.unwrap_or(excess);
    } else if total.is_none() && reasoning > output {
        output = output.saturating_add(reasoning);
    }
    Some(Tokens { input, cache_read, cache_write, output, reasoning })
}

fn anthropic(usage: &Value, before: Tokens) -> Option<Tokens> {
    first(usage, &["/input_tokens", "/output_tokens"])?;
    let raised = |name: &str, before| usage[name].as_u64().filter(|&it| it > 0).unwrap_or(before);
    let details = &usage["output_tokens_details"];
    Some(Tokens {
        input: raised("input_tokens", before.input),
        cache_read: raised("cache_read_input_tokens", before.cache_read),
        cache_write: raised("cache_creation_input_tokens", before.cache_write),
        output: usage["output_tokens"].as_u64().unwrap_or(before.output),
        reasoning: first(details, &["/thinking_tokens", "/reasoning_tokens"])
            .unwrap_or(before.reasoning),
    })
}

/// Changes `term` if the response states it. The last statement holds, since a provider may serve
/// a request in another tier than it began with.
pub fn restate(term: &mut Option<String>, stated: Option<&str>) {
    if let Some(stated) = stated {
        let name = text::clip(stated, MAX_TERM).to_lowercase();
        // Vertex AI says `ON_DEMAND_PRIORITY`.
        let name = name.strip_prefix("on_demand_").unwrap_or(&name);
        *term = (!STANDARD.contains(&name)).then(|| name.to_owned());
    }
}

/// Gemini lists its counts by modality.
fn of_modality(list: &Value, modality: &str) -> Option<u64> {
    list.as_array()?.iter().find(|it| it["modality"] == modality)?["tokenCount"].as_u64()
}

pub fn note_terms(usage: &Value, terms: &mut Terms) {
    let tier =
        ["service_tier", "serviceTier", "trafficType"].iter().find_map(|it| usage[it].as_str());
    restate(&mut terms.tier, tier);
    restate(&mut terms.speed, usage["speed"].as_str());
    restate(&mut terms.region, usage["inference_geo"].as_str());

    let inward = usage.get("input_tokens_details").unwrap_or(&usage["prompt_tokens_details"]);
    let outward = usage.get("output_tokens_details").unwrap_or(&usage["completion_tokens_details"]);
    terms.is_explicit_cache |= inward["cache_type"] == "ephemeral";
    let uncached = |modality| {
        let cached = of_modality(&usage["cacheTokensDetails"], modality).unwrap_or(0);
        Some(of_modality(&usage["promptTokensDetails"], modality)?.saturating_sub(cached))
    };
    let made = |modality| of_modality(&usage["candidatesTokensDetails"], modality);
    let counts = [
        (&mut terms.long_cache_write, first(usage, &["/cache_creation/ephemeral_1h_input_tokens"])),
        (
            &mut terms.half_day_cache_write,
            first(inward, &["/cache_write_tokens_details/ttl_12h_tokens"]),
        ),
        (&mut terms.searches, first(usage, &["/server_tool_use/web_search_requests"])),
        (&mut terms.fetched_input, usage["toolUsePromptTokenCount"].as_u64()),
        (&mut terms.audio_input, inward["audio_tokens"].as_u64().or(uncached("AUDIO"))),
        (&mut terms.image_input, inward["image_tokens"].as_u64().or(uncached("IMAGE"))),
        (&mut terms.audio_output, outward["audio_tokens"].as_u64().or(made("AUDIO"))),
        (&mut terms.image_output, outward["image_tokens"].as_u64().or(made("IMAGE"))),
    ];
    for (term, stated) in counts {
        *term = stated.unwrap_or(*term);
    }
}
