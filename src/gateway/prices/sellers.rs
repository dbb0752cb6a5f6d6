//! Tells from an endpoint's host whose prices apply, by the names that LiteLLM's file uses.

/// The ends of the hosts whose domain is not the seller's name.
const BY_END: [(&str, &str); 13] = [
    ("api.x.ai", "xai"),
    ("api.z.ai", "zai"),
    ("dashscope-intl.aliyuncs.com", "dashscope"),
    ("dashscope.aliyuncs.com", "qwen_ai_platform"),
    ("generativelanguage.googleapis.com", "gemini"),
    ("aiplatform.googleapis.com", "vertex_ai"),
    (".rep.googleapis.com", "vertex_ai"),
    (".services.ai.azure.com", "azure_ai"),
    (".azure.com", "azure"),
    ("ai-gateway.vercel.sh", "vercel_ai_gateway"),
    (".githubcopilot.com", "github_copilot"),
    ("integrate.api.nvidia.com", "nvidia_nim"),
    (".volces.com", "volcengine"),
];

/// The names under which the file may list the seller at `host`.
pub fn names(host: &str) -> Vec<String> {
    if let Some((_, name)) = BY_END.iter().find(|(end, _)| host.ends_with(end)) {
        return vec![(*name).into()];
    }
    match host.rsplit('.').nth(1) {
        // A seller's Chinese service has prices of its own.
        Some(domain) if !host.ends_with(".cn") => vec![domain.into(), format!("{domain}_ai")],
        _ => Vec::new(),
    }
}

/// The key of the factor by which a regional host is dearer, if this is one.
pub fn uplift_key(host: &str) -> Option<String> {
    match host.strip_suffix(".api.openai.com") {
        Some("gov") => Some("fedramp_uplift_multiplier".into()),
        Some(region) => Some(format!("regional_processing_uplift_multiplier_{region}")),
        None if host.ends_with("-aiplatform.googleapis.com")
            || host.ends_with(".rep.googleapis.com") =>
        {
            Some("regional_endpoint_uplift_multiplier".into())
        }
        None => None,
    }
}
