//! Chooses sessions by their latest run.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use crate::cli::args;
use crate::receipt::EndingKind;
use crate::service::history::Latest;

#[derive(clap::Args)]
pub struct Filter {
    /// Only those with this label; repeat it to require several
    #[arg(long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Only those with one of these harnesses
    #[arg(long, value_name = "NAME|none", value_delimiter = ',')]
    harness: Vec<String>,
    /// Only those whose latest run ended in one of these ways, such as `failed,timeout`
    #[arg(long, value_name = "KIND|running", value_delimiter = ',', value_parser = ending)]
    ending: Vec<Ending>,
    /// Only those whose latest run started since then, such as 12h, 7d or 2026-01-31 (UTC)
    #[arg(long, value_name = "AGE|DATE", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only those whose latest run started before then
    #[arg(long, value_name = "AGE|DATE", value_parser = moment)]
    older_than: Option<Timestamp>,
}

#[derive(Clone)]
enum Ending {
    Running,
    Of(EndingKind),
}

fn ending(text: &str) -> Result<Ending, String> {
    let kind = EndingKind::deserialize(StrDeserializer::<Error>::new(text));
    match text {
        "running" => Ok(Ending::Running),
        _ => kind.map(Ending::Of).map_err(|error| format!("{error}, `running`")),
    }
}

fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(args::age(text).ok()?).ok();
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    const EXPECTED: &str = "expected an age such as 12h or 7d, or a date such as 2026-01-31";
    // A bare number is too likely to be meant as days, or as a date.
    if text.parse::<f64>().is_ok() {
        return Err(EXPECTED);
    }
    text.parse().ok().or_else(in_utc).or_else(ago).ok_or(EXPECTED)
}

impl Filter {
    pub fn admits(&self, latest: &Latest) -> bool {
        let has_label = |wanted: &String| match wanted.split_once('=') {
            Some((key, value)) => latest.labels.get(key).is_some_and(|own| own == value),
            None => latest.labels.contains_key(wanted),
        };
        let harness = latest.harness.as_deref().unwrap_or("none");
        let has_ending = |wanted: &Ending| match wanted {
            Ending::Running => latest.running,
            Ending::Of(kind) => latest.ending.as_ref().is_some_and(|own| own.kind == *kind),
        };
        let started = || latest.started_at.as_ref()?.parse::<Timestamp>().ok();
        self.label.iter().all(has_label)
            && (self.harness.is_empty() || self.harness.iter().any(|wanted| wanted == harness))
            && (self.ending.is_empty() || self.ending.iter().any(has_ending))
            && self.since.is_none_or(|since| started().is_some_and(|at| at >= since))
            && self.older_than.is_none_or(|limit| started().is_some_and(|at| at < limit))
    }
}
