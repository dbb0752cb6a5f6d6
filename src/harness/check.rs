//! Validates a harness contract, collecting every problem rather than stopping at the first.

use super::definition::{Harness, Store};
use super::gateway::{Providers, Route};
use super::glob::matches_name;

const FORMATS: &[&str] = &[
    "claude-code.projects-jsonl",
    "codex.rollout-jsonl",
    "opencode.sqlite",
    "pi.session-jsonl",
    "kimi.session-dir",
    "factory.session-jsonl",
    "gemini.chat-json",
    "amp.thread-json",
    "forge.sqlite",
    "hermes.state-sqlite",
    "prime.session-jsonl",
    "openclaw.session-jsonl",
    "sidecar.message-json",
    "sidecar.session-json",
];

#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    fn require(&mut self, holds: bool, field: &str, otherwise: &str) {
        if !holds {
            self.0.push(format!("{field}: {otherwise}"));
        }
    }

    fn one_of(&mut self, field: &str, value: &str, known: &[&str]) {
        let otherwise = format!("unknown value `{value}`; use one of {}", known.join(", "));
        self.require(known.contains(&value), field, &otherwise);
    }

    fn names_id(&mut self, field: &str, args: &[String]) {
        self.require(args.iter().any(|arg| arg.contains("{id}")), field, "must contain {id}");
    }

    fn under_home(&mut self, field: &str, path: &str) {
        let mut depth = Some(0usize);
        for segment in path.split('/') {
            depth = match segment {
                "" | "." => depth,
                ".." => depth.and_then(|depth| depth.checked_sub(1)),
                _ => depth.map(|depth| depth + 1),
            };
        }
        let fault = match depth {
            _ if path.starts_with(['/', '~']) => "is absolute; it must be relative to HOME",
            None => "escapes HOME",
            Some(0) => "is HOME itself",
            _ if path.split('/').any(|s| matches!(s, "" | "." | "..")) => "is not normalised",
            _ => return,
        };
        self.0.push(format!("{field}: `{path}` {fault}"));
    }

    /// A reference must name a place that is searched, and a path within it.
    fn reference(&mut self, field: &str, reference: &str, harness: &Harness) {
        let mut files = harness.carry.copy.iter().chain(&harness.carry.login);
        let is_known = reference.split_once(':').is_some_and(|(place, path)| {
            !path.is_empty()
                && (["env", "managed", "process", "settings", "flag", "run"].contains(&place)
                    || place.starts_with('/')
                    || place.starts_with("workspace/")
                    || files.any(|file| matches_name(place, file) || matches_name(file, place)))
        });
        let otherwise =
            format!("`{reference}` names no variable, setting, flag or carried-in file");
        self.require(is_known, field, &otherwise);
    }

    fn conditions(&mut self, field: &str, conditions: &[String], harness: &Harness) {
        for test in conditions.iter().flat_map(|condition| condition.split('|')) {
            let test = test.trim().trim_start_matches('!');
            self.reference(field, test.split_once('=').map_or(test, |(it, _)| it), harness);
        }
    }

    fn templates(&mut self, field: &str, templates: &[String], harness: &Harness) {
        for part in templates.iter().flat_map(|template| template.split('{').skip(1)) {
            match part.split_once('}') {
                Some((reference, _)) => self.reference(field, reference, harness),
                None => self.require(false, field, "has a `{` that is not closed"),
            }
        }
    }

    fn route(&mut self, field: &str, route: &Route, harness: &Harness) {
        self.conditions(&format!("{field}.when"), &route.when, harness);
        self.templates(&format!("{field}.url"), &route.url, harness);
        let keys = [
            &route.keys,
            &route.key_variables,
            &route.headers,
            &route.header_variables,
            &route.helpers,
        ];
        for key in keys.into_iter().flatten() {
            self.reference(field, key, harness);
        }
        if route.direct.is_none() {
            self.require(!route.url.is_empty(), &format!("{field}.url"), "is missing");
            let pins = serde_json::to_string(&route.pin).is_ok_and(|pin| pin.contains("{gateway}"));
            self.require(pins, &format!("{field}.pin"), "must contain {gateway}");
        }
    }

    fn providers(&mut self, field: &str, table: &Providers, harness: &Harness) {
        self.conditions(&format!("{field}.when"), &table.when, harness);
        for (name, reference) in [("each", &table.each), ("url", &table.url), ("key", &table.key)] {
            let place = reference.split_once(':').map_or("", |(place, _)| place);
            let is_copied = harness.carry.copy.iter().any(|file| matches_name(place, file));
            self.require(
                is_copied,
                &format!("{field}.{name}"),
                "must be FILE:path, with a file of carry.copy",
            );
        }
        let named = table.variable_forms.iter().all(|form| form.contains("NAME"));
        self.require(named, &format!("{field}.variable_forms"), "each must contain NAME");
        self.require(
            harness.gateway.partial,
            field,
            "needs gateway.partial, since an entry may get no route",
        );
    }

    fn gateway(&mut self, harness: &Harness) {
        let gateway = &harness.gateway;
        self.templates("gateway.provider", &gateway.provider, harness);
        for reference in
            [&gateway.env_in, &gateway.readable, &gateway.refresh_tokens, &gateway.overridden]
                .into_iter()
                .flatten()
        {
            self.reference("gateway", reference, harness);
        }
        for table in gateway.managed_env.iter().chain(&gateway.workspace_env) {
            self.reference("gateway", &table.at, harness);
            self.conditions("gateway", &table.when, harness);
            let is_circular =
                table.when.iter().chain([&table.at]).any(|it| it.contains("managed:"));
            self.require(
                !is_circular,
                "gateway",
                "a table of variables cannot refer to `managed:`",
            );
        }
        for (index, route) in gateway.routes.iter().enumerate() {
            self.route(&format!("gateway.routes[{index}]"), route, harness);
        }
        for (index, table) in gateway.providers.iter().enumerate() {
            self.providers(&format!("gateway.providers[{index}]"), table, harness);
        }
        let is_route =
            |it: &String| it.split_once(" /").is_some_and(|(method, _)| !method.is_empty());
        self.require(
            gateway.also.iter().all(is_route),
            "gateway.also",
            "each must be `METHOD /path`",
        );
        for (index, login) in gateway.logins.iter().enumerate() {
            let field = format!("gateway.logins[{index}]");
            self.require(
                harness.carry.login.contains(&login.file),
                &field,
                "its file is not in carry.login",
            );
            self.require(!login.access_token.is_empty(), &field, "needs access_token");
            for path in login.shield.iter().flat_map(|shield| &shield.frozen) {
                self.under_home(&format!("{field}.shield.frozen"), path);
            }
        }
    }

    fn remember(&mut self, harness: &Harness) {
        let remember = &harness.remember;
        let preferences = remember.settings.iter().map(|it| &it.file);
        let answers = remember.answers.iter().map(|it| &it.file);
        let memory = remember.memory.iter().map(|it| &it.dir);
        let plain = remember.history.iter().chain(&remember.picker_index);
        for path in plain.chain(preferences).chain(answers).chain(memory) {
            self.under_home("remember", path);
        }
        if let Some(memory) = &remember.memory {
            for reference in memory.when.iter().chain(&memory.moved_by) {
                self.reference("remember.memory", reference, harness);
            }
        }
        for (index, question) in remember.answers.iter().enumerate() {
            let field = format!("remember.answers[{index}]");
            self.require(!question.means.is_empty(), &field, "needs `means`");
            let has_one = question.at.is_some() != question.line.is_some();
            self.require(has_one, &field, "needs either `at` or `line`");
        }
    }

    fn store(&mut self, field: &str, store: &Store) {
        self.under_home(&format!("{field}.root"), &store.root);
        self.one_of(&format!("{field}.format"), &store.format, FORMATS);
        let modes = ["jsonl-append", "json-rewrite", "sqlite-wal"];
        self.one_of(&format!("{field}.write"), &store.write, &modes);
        let files = format!("{field}.files");
        self.require(!store.files.is_empty(), &files, "needs at least one glob");
        for glob in &store.files {
            let otherwise = format!("the per-session glob `{glob}` must contain {{id}}");
            self.require(
                store.shared || store.by_header || glob.contains("{id}"),
                &files,
                &otherwise,
            );
        }
    }
}

/// Each problem as `field: what is wrong`.
pub fn problems(harness: &Harness) -> Vec<String> {
    let mut report = Report::default();
    report.require(harness.version == 1, "version", "must be 1");
    report.require(!harness.cli_version.trim().is_empty(), "cliVersion", "must not be blank");
    report.require(!harness.stores.is_empty(), "stores", "needs at least one store");
    for (index, store) in harness.stores.iter().enumerate() {
        report.store(&format!("stores[{index}]"), store);
    }
    for (index, other) in harness.other_stores.iter().enumerate() {
        let field = format!("other_stores[{index}]");
        report.under_home(&format!("{field}.root"), &other.root);
        let is_described = match &other.like {
            Some(root) => harness.stores.iter().any(|store| store.root == *root),
            None => !other.files.is_empty(),
        };
        report.require(is_described, &field, "needs `files`, or a store's root as `like`");
    }

    let identity = &harness.identity;
    let given = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.trim().is_empty());
    let kinds = ["pre-minted", "api-created", "first-event", "in-store"];
    report.one_of("identity.kind", &identity.kind, &kinds);
    match identity.kind.as_str() {
        "pre-minted" => report.names_id("identity.args", &identity.args),
        "api-created" => report.require(given(&identity.call), "identity.call", "is missing"),
        "first-event" => {
            report.require(given(&identity.event), "identity.event", "is missing");
            let positive = identity.deadline_ms.is_some_and(|ms| ms > 0);
            report.require(positive, "identity.deadlineMs", "must be positive");
        }
        _ => {}
    }
    report.one_of("resume.kind", &harness.resume.kind, &["args", "api"]);
    if harness.resume.kind == "args" {
        report.names_id("resume.args", &harness.resume.args);
    }

    let evidence = &harness.evidence;
    let sources = ["provider-response", "session-record", "turn-context"];
    report.one_of("evidence.servedModel", &evidence.served_model, &sources);
    let usages = ["per-response", "cumulative", "session-total"];
    report.one_of("evidence.usage", &evidence.usage, &usages);
    report.one_of("evidence.endingError", &evidence.ending_error, &["session-record", "none"]);

    // A store variable may stand in for HOME.
    for (name, path) in harness.store_env.iter().filter(|(_, path)| !matches!(&path[..], "" | "."))
    {
        report.under_home(&format!("storeEnv.{name}"), path);
    }
    let carry = &harness.carry;
    for path in carry.copy.iter().chain(&carry.link).chain(&carry.login) {
        report.under_home("carry", path);
    }
    if let Some(name) = &carry.moved_by {
        report.require(
            harness.store_env.contains_key(name),
            "carry.moved_by",
            "is not in store_env",
        );
    }
    for reference in carry.refers.settings.all().chain(&carry.refers.keyed_by_path) {
        for plain in carry.refers.expand(reference).0 {
            report.reference("carry.refers", &plain, harness);
        }
    }
    for (index, choice) in harness.choices.iter().enumerate() {
        let are_listed = choice.implied_by.values().all(|value| choice.values.contains(value));
        let field = format!("choices[{index}].implied_by");
        report.require(are_listed, &field, "names a value that is not in `values`");
    }
    let mirror = &harness.mirror;
    let has_start = mirror.flags.is_empty() || !mirror.line_start.is_empty();
    report.require(has_start, "mirror.line_start", "is missing");
    report.gateway(harness);
    report.remember(harness);
    for seed in &harness.seeds {
        report.under_home("seeds.file", &seed.file);
    }
    for file in harness.notes.files.keys().chain(&harness.notes.file) {
        report.under_home("notes", file);
    }
    for file in &harness.workspace.settings_above {
        report.under_home("workspace.settings_above", file);
    }
    for path in &harness.fixed_temp_dirs {
        let name = path.strip_prefix("/tmp/").filter(|name| !name.contains('/'));
        let own = name.is_some_and(|name| name.ends_with("-{uid}"));
        report.require(own, "fixed_temp_dirs", "each must have the form /tmp/NAME-{uid}");
    }
    for file in harness.verify.files.keys() {
        report.under_home("verify.files", file);
    }
    let args = &harness.verify.args;
    let prompts = args.is_empty() || args.iter().any(|arg| arg.contains("{prompt}"));
    report.require(prompts, "verify.args", "must contain {prompt}");
    let additions = [
        &harness.always,
        &harness.interactive,
        &harness.confined,
        &harness.unattended,
        &harness.mcp,
    ];
    let pins =
        harness.gateway.routes.iter().map(|route| &route.pin).chain([&harness.gateway.offline]);
    if additions.into_iter().chain(pins).any(|additions| !additions.settings.is_empty()) {
        let otherwise = "is needed to pass the pinned settings";
        report.require(!harness.settings.flags.is_empty(), "settings.flags", otherwise);
    }
    report.0
}
