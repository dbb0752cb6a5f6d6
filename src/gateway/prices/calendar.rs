//! Prices that depend on the time: changes that are announced for a date, and off-peak hours.

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use serde_json::Value;

use super::Rates;

const SCHEDULED: &str = "scheduled_pricing";
const OFF_PEAK: &str = "off_peak_pricing";
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

pub fn matters(entry: &Rates) -> bool {
    entry.contains_key(SCHEDULED) || entry.contains_key(OFF_PEAK)
}

/// Lays the prices that held at `time` over the entry. Fails with what cannot be read.
pub fn apply(entry: &mut Rates, time: Timestamp) -> Result<(), String> {
    if let Some(changes) = entry.remove(SCHEDULED) {
        let mut changes = dated(&changes).ok_or(format!("readable {SCHEDULED}"))?;
        changes.sort_by_key(|(start, _)| *start);
        for (_, rates) in changes.into_iter().filter(|(start, _)| *start <= time) {
            entry.extend(rates.clone());
        }
    }
    if let Some(off_peak) = entry.remove(OFF_PEAK)
        && is_off_peak(&off_peak, time).ok_or(format!("readable {OFF_PEAK}"))?
    {
        entry.extend(off_peak.as_object().cloned().unwrap_or_default());
    }
    Ok(())
}

fn dated(changes: &Value) -> Option<Vec<(Timestamp, &Rates)>> {
    let changes = changes.as_array()?.iter();
    changes.map(|it| Some((it["effective_at"].as_str()?.parse().ok()?, it.as_object()?))).collect()
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A day is its number, from 1 for Monday, or its English name, which may be cut short.
fn weekday_number(day: &Value) -> Option<i64> {
    let Some(name) = day.as_str().map(str::to_lowercase) else {
        return day.as_i64().filter(|number| (1..=7).contains(number));
    };
    let mut days = (1..).zip(WEEKDAYS);
    Some(days.find(|(_, whole)| name.len() >= 3 && whole.starts_with(&name))?.0)
}

fn is_off_peak(table: &Value, time: Timestamp) -> Option<bool> {
    let zone = match table["weekday_timezone"].as_str() {
        Some(name) => TimeZone::get(name).ok()?,
        None => TimeZone::UTC,
    };
    let weekday = i64::from(zone.to_datetime(time).weekday().to_monday_one_offset());
    let now = TimeZone::UTC.to_datetime(time).time();
    // The table's own hours hold beside those of its windows.
    let windows = table.get("windows").map_or(&[][..], one_or_many);
    let has_own_hours = windows.is_empty() || table.get("hours_utc").is_some();
    for window in windows.iter().chain(has_own_hours.then_some(table)) {
        if let Some(days) = window.get("weekdays") {
            let days: Option<Vec<_>> = one_or_many(days).iter().map(weekday_number).collect();
            if !days?.contains(&weekday) {
                continue;
            }
        }
        for hours in one_or_many(&window["hours_utc"]) {
            let (start, end) = hours.as_str()?.split_once('-')?;
            let (start, end): (Time, Time) = (start.parse().ok()?, end.parse().ok()?);
            // Hours that do not end after they start run past midnight.
            let is_within =
                if start < end { start <= now && now < end } else { start <= now || now < end };
            if is_within {
                return Some(true);
            }
        }
    }
    Some(false)
}
