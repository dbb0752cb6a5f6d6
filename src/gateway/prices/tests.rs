//! Prices against the whole of LiteLLM's own file.

use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;

use super::*;

static REAL: LazyLock<Prices> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install-prices");
    let output = Command::new(script).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Prices::load(String::from_utf8(output.stdout).unwrap().trim().as_ref()).unwrap()
});

/// Parts of the keys that price what a response's usage does not count, or that repeat another key.
const UNUSED: [&str; 12] = [
    "_second",
    "_character",
    "_dbu_",
    "_video_",
    "_cache_hit",
    "_decisions",
    "citation_",
    "code_interpreter_",
    "google_maps_",
    "cache_read_input_audio",
    "cache_read_input_image",
    "search_context_",
];

/// A response of one token at the price `key`, or `None` if no kind of token has that price.
fn one_token_of(key: &str) -> Option<(Tokens, Terms)> {
    let tiers = ["priority", "flex", "ultrafast", "balanced", "batches"];
    let (key, tier) = match key.rsplit_once('_') {
        Some((rest, tier)) if tiers.contains(&tier) => {
            (rest, Some(tier.replace("batches", "batch")))
        }
        _ => (key, None),
    };
    let (key, prompt) = match key.strip_suffix("k_tokens").and_then(|it| it.rsplit_once("_above_"))
    {
        Some((rest, thousands)) => (rest, thousands.parse::<u64>().ok()? * 1000 + 1),
        None => (key, 1),
    };
    let (tokens, terms) = match key {
        "input_cost_per_token" => ("input", json!({})),
        "input_cost_per_audio_token" => ("input", json!({"audio_input": 1})),
        "input_cost_per_image_token" => ("input", json!({"image_input": 1})),
        "cache_read_input_token_cost" => ("cache_read", json!({})),
        "explicit_cache_read_input_token_cost" => {
            ("cache_read", json!({"is_explicit_cache": true}))
        }
        "cache_creation_input_token_cost" => ("cache_write", json!({})),
        "cache_creation_input_token_cost_above_1hr" => {
            ("cache_write", json!({"long_cache_write": 1}))
        }
        "cache_creation_input_token_cost_above_12hr" => {
            ("cache_write", json!({"half_day_cache_write": 1}))
        }
        "output_cost_per_token" | "output_cost_per_reasoning_token" => ("output", json!({})),
        "output_cost_per_audio_token" => ("output", json!({"audio_output": 1})),
        "output_cost_per_image_token" => ("output", json!({"image_output": 1})),
        _ => return None,
    };
    let tokens = json!({tokens: 1, "reasoning": u64::from(key.contains("reasoning"))});
    let terms = Terms { tier, longest_prompt: Some(prompt), ..serde_json::from_value(terms).ok()? };
    Some((serde_json::from_value(tokens).ok()?, terms))
}

#[test]
fn every_price_of_every_chat_model_is_used_where_it_applies() {
    let (mut checked, mut wrong) = (0, Vec::new());
    for (name, mut entry) in REAL.0.keys().filter_map(|name| Some((name, REAL.entry(name)?))) {
        if !entry.get("mode").is_some_and(|mode| mode == "chat" || mode == "responses") {
            continue;
        }
        entry.retain(|key, _| key != "off_peak_pricing" && key != "scheduled_pricing");
        let fee = entry.get("input_cost_per_request").and_then(Value::as_f64).unwrap_or(0.0);
        let own = [Value::Object(entry.clone())];
        for row in entry.get(TIERED).and_then(Value::as_array).map_or(&own[..], Vec::as_slice) {
            let prices = row.as_object().unwrap().iter().filter(|(key, _)| key.contains("cost"));
            for (key, price) in prices {
                let Some((tokens, mut terms)) = one_token_of(key) else {
                    let is_known = UNUSED.iter().any(|part| key.contains(part))
                        || key.contains("cost_per_image")
                        || key == "input_cost_per_request";
                    assert!(is_known, "{name} has a new kind of price: {key}");
                    continue;
                };
                if let Some(end) = row["range"][1].as_f64() {
                    terms.longest_prompt = Some(end as u64);
                }
                let cost = entry::cost(entry.clone(), tokens, &terms).map(|cost| cost.usd);
                checked += 1;
                if cost != Ok(price.as_f64().unwrap() + fee) {
                    wrong.push(format!("{name} {key}: {cost:?}, not {price}"));
                }
            }
        }
    }
    // Only audio has a price for long prompts here, and it is lower than the one for short ones.
    wrong.retain(|it| {
        !it.starts_with("gemini-2.5-flash input_cost_per_audio_token_above_200k_tokens:")
    });
    assert_eq!(wrong, Vec::<String>::new());
    assert!(checked > 20_000, "{checked}");
}

/// The cost of a thousand tokens of input, for a million.
fn per_million(model: &str, terms: Value) -> Result<(f64, Vec<String>), String> {
    let tokens = Tokens { input: 1000, ..Tokens::default() };
    let cost = REAL.cost(model, tokens, &serde_json::from_value(terms).unwrap())?;
    Ok(((cost.usd * 1e7).round() / 1e4, cost.assumptions))
}

#[test]
fn the_tier_the_speed_the_region_the_seller_and_the_time_choose_the_price() {
    let at = |time: &str| time.parse::<jiff::Timestamp>().unwrap().as_second();
    let (openai, anthropic) = ("https://api.openai.com", "https://api.anthropic.com");
    let alibaba = "https://dashscope-intl.aliyuncs.com";
    for (model, terms, usd) in [
        ("gpt-6-astra", json!({"endpoint": openai}), 10.0),
        ("gpt-6-astra", json!({"endpoint": openai, "tier": "ultrafast"}), 60.0),
        ("gpt-6-astra", json!({"endpoint": openai, "tier": "fast"}), 20.0),
        ("gpt-6-astra", json!({"endpoint": "https://eu.api.openai.com"}), 11.0),
        ("gpt-6-astra", json!({"endpoint": "https://gov.api.openai.com"}), 11.0),
        ("claude-opus-5-5", json!({"endpoint": anthropic, "speed": "fast"}), 8.0),
        ("claude-opus-5-5", json!({"endpoint": anthropic, "speed": "fast", "region": "us"}), 8.8),
        ("claude-opus-5-5", json!({"endpoint": "https://us-east5-aiplatform.googleapis.com"}), 4.4),
        ("claude-opus-5-5", json!({"endpoint": anthropic, "billing": "free"}), 0.0),
        ("qwen3-coder-plus", json!({"endpoint": alibaba}), 1.0),
        ("qwen3-coder-plus", json!({"endpoint": alibaba, "longest_prompt": 32_001}), 1.8),
        (
            "deepseek-v4-flash-0731",
            json!({"endpoint": alibaba, "at": at("2026-12-01T13:59:00Z")}),
            0.44,
        ),
        (
            "deepseek-v4-flash-0731",
            json!({"endpoint": alibaba, "at": at("2026-12-01T14:00:00Z")}),
            0.22,
        ),
        (
            "muse-ember-1.1",
            json!({"endpoint": "https://api.meta.ai", "at": at("2026-12-16T08:00:00Z")}),
            0.07,
        ),
    ] {
        assert_eq!(per_million(model, terms.clone()), Ok((usd, Vec::new())), "{model} {terms}");
    }
    let on = |time| {
        let terms = json!({"endpoint": "https://api.deepseek.com", "at": at(time)});
        per_million("deepseek-v4-pro", terms).unwrap().0
    };
    assert!(on("2026-12-05T02:00:00Z") < on("2026-12-04T02:00:00Z"), "Saturday is off-peak");
    let assumed = vec!["proxy.test charges what `openai` does".to_owned()];
    assert_eq!(
        per_million("gpt-6-astra", json!({"endpoint": "http://proxy.test:81"})),
        Ok((10.0, assumed))
    );
}

#[test]
fn off_peak_days_are_those_of_the_named_zone_and_may_be_named() {
    let price = |off_peak: &Value, time: &str| {
        let mut entry =
            json!({INPUT: 2, "off_peak_pricing": off_peak}).as_object().unwrap().clone();
        entry["off_peak_pricing"][INPUT] = 1.into();
        calendar::apply(&mut entry, time.parse().unwrap()).map(|()| entry[INPUT].as_u64().unwrap())
    };
    let on = |days: Value, zone: &str| json!({"weekday_timezone": zone, "hours_utc": "03:00-04:00", "windows": [{"hours_utc": "00:00-00:00", "weekdays": days}]});
    // Saturday begins in Shanghai at 16:00 on Friday, UTC.
    for days in [json!([6, 7]), json!(["Saturday", "sun"])] {
        let (shanghai, utc) = (on(days.clone(), "Asia/Shanghai"), on(days, "UTC"));
        assert_eq!(price(&shanghai, "2026-12-04T15:59:00Z"), Ok(2));
        assert_eq!(price(&shanghai, "2026-12-04T16:00:00Z"), Ok(1));
        assert_eq!(price(&shanghai, "2026-12-06T16:00:00Z"), Ok(2));
        assert_eq!(price(&utc, "2026-12-04T16:00:00Z"), Ok(2));
        assert_eq!(price(&utc, "2026-12-04T03:30:00Z"), Ok(1));
    }
    for unreadable in [on(json!(["weekend"]), "UTC"), on(json!([6]), "Mars/Olympus")] {
        assert!(price(&unreadable, "2026-12-04T16:00:00Z").is_err());
    }
    let real = |time: &str| {
        let at = time.parse::<jiff::Timestamp>().unwrap().as_second();
        per_million("tencent/deepseek-v4-flash-202605", json!({"at": at})).unwrap().0
    };
    assert!(real("2026-12-05T02:00:00Z") < real("2026-12-04T02:00:00Z"));
}

#[test]
fn what_the_file_lacks_is_named_and_never_gets_the_standard_price() {
    for (model, terms, missing) in [
        ("claude-opus-5-5", json!({"tier": "priority"}), "input_cost_per_token_priority"),
        ("gpt-6-astra", json!({"tier": "scale"}), "input_cost_per_token_scale"),
        ("claude-opus-5-5", json!({"region": "mars"}), "provider_specific_entry.mars"),
        ("claude-haiku-4-5", json!({"speed": "fast"}), "provider_specific_entry.fast"),
        ("claude-haiku-4-5", json!({"searches": 1}), "search_context_cost_per_query"),
        ("gpt-6-astra", json!({"endpoint": "https://jp.api.openai.com"}), "multiplier_jp"),
        ("gpt-6-astra", json!({"paid_tool": "file_search_call"}), "file_search_call"),
        ("codex-auto-review", json!({}), "no entry"),
        ("qwen-plus-2025-04-28", json!({}), "no single price"),
        ("dashscope/qwen3-coder-plus", json!({"longest_prompt": 2_000_000}), "no range"),
    ] {
        let why = per_million(model, terms).unwrap_err();
        assert!(why.contains(missing) && why.contains(model), "{why}");
    }
}
