//! The page's plot: the running total of tokens by kind, with a mark at each refusal.

use jiff::Timestamp;

use super::{counted, put};
use crate::export::{Run, conversation, duration, grouped};
use crate::receipt::usage::Tokens;
use crate::text::name_of;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;
/// Responses that are closer than this are drawn as one.
const GRAIN: f64 = 2.0;
/// From the bottom up.
const KINDS: [&str; 4] = ["Cache read", "Cache write", "Input", "Output"];

fn parts(tokens: Tokens) -> [u64; 4] {
    [tokens.cache_read, tokens.cache_write, tokens.input, tokens.output]
}

struct Point {
    /// Where the request was sent, and where its response ended.
    from: f64,
    x: f64,
    at: Timestamp,
    total: Tokens,
    /// The thread and the step.
    step: (usize, usize),
}

pub fn render(out: &mut String, run: &Run) {
    let (start, end) = (run.started(), run.ended());
    let span = start.duration_until(end).as_secs_f64().max(0.001);
    let x = |at| (start.duration_until(at).as_secs_f64() / span).clamp(0.0, 1.0) * (WIDTH - GRAIN);
    let points = points(run, x);
    let Some(plotted) = points.last().map(|last| last.total).filter(|it| it.total() > 0) else {
        return;
    };
    let top = ceiling(plotted.total());
    let y = |count: f64| HEIGHT - count / top * HEIGHT;

    *out += "<section id=tokens><h2>Tokens over time</h2><div class='card plot'><ul class=legend>";
    for (kind, (name, count)) in KINDS.iter().zip(parts(plotted)).enumerate().rev() {
        put!(out, "<li><i class=k{kind}></i>{name} <b>{}</b>", grouped(count));
    }
    if run.denials().iter().any(|denial| denial.first_at.is_some()) {
        *out += "<li><i class=pin></i>Refusal";
    }
    put!(
        out,
        "</ul><div class=y><span>{}</span><span>{}</span><span>0</span></div>\
         <svg viewBox='0 0 {WIDTH} {HEIGHT}' preserveAspectRatio=none aria-label='The running total of tokens'>\
         <path class=grid d='M0 0H{WIDTH}M0 {}H{WIDTH}M0 {HEIGHT}H{WIDTH}'/>",
        short(top),
        short(top / 2.0),
        HEIGHT / 2.0,
    );
    // Each band is drawn over the taller one behind it.
    for kind in (0..KINDS.len()).rev() {
        put!(out, "<path class=k{kind} d='M0 {HEIGHT}");
        for point in &points {
            let height = parts(point.total)[..=kind].iter().map(|&count| count as f64).sum();
            put!(out, "H{:.1}L{:.1} {:.1}", point.from, point.x, y(height));
        }
        put!(out, "H{WIDTH}V{HEIGHT}Z'/>\n");
    }
    for (index, Point { from: x, at, total, step: (thread, step), .. }) in points.iter().enumerate()
    {
        let width = points.get(index + 1).map_or(WIDTH, |next| next.from) - x;
        put!(
            out,
            "<a href=#s{thread}-{step} tabindex=-1><rect x={x:.1} width={width:.1} height={HEIGHT} /><title>{} after {}</title></a>",
            counted(total.total(), "token"),
            duration(start, *at),
        );
    }
    for (index, denial) in run.denials().iter().enumerate() {
        let Some(at) = denial.first_at.as_deref().and_then(conversation::time) else { continue };
        let target = run.causes[index]
            .map_or(format!("r{index}"), |it| super::conversation::anchor(it.place));
        put!(
            out,
            "<a href=#{target} tabindex=-1><path class=line d='M{0:.1} 0V{HEIGHT}'/><path class=dot d='M{0:.1} 0v.01'/>\
             <title>Refused: {1} {2}</title></a>",
            x(at),
            name_of(&denial.operation),
            super::Safe(denial.target.display()),
        );
    }
    let middle = start.checked_add(start.duration_until(end) / 2).unwrap_or(end);
    put!(
        out,
        "</svg><div class=x><span>0</span><span>{}</span><span>{}</span></div>",
        duration(start, middle),
        duration(start, end)
    );
    let all = run.receipt.figures.counts().map_or(0, |it| it.tokens.total());
    if let rest @ 1.. = all.saturating_sub(plotted.total()) {
        put!(
            out,
            "<small>Not plotted: {} that no step has, such as those of side calls.</small>",
            counted(rest, "token")
        );
    }
    *out += "</div></section>\n";
}

fn points(run: &Run, x: impl Fn(Timestamp) -> f64) -> Vec<Point> {
    let mut responses = Vec::new();
    for (thread, steps) in run.threads.iter().map(|thread| &thread.steps).enumerate() {
        responses.extend(steps.iter().enumerate().filter_map(|(index, step)| {
            let response = step.response.as_ref()?;
            Some((response.at?, step.asked_at, response.tokens?, (thread, index)))
        }));
    }
    responses.sort_by_key(|(at, ..)| *at);
    let (mut points, mut total) = (Vec::<Point>::new(), Tokens::default());
    for (at, asked_at, tokens, step) in responses {
        total = total.plus(tokens);
        let earliest = points.last().map_or(0.0, |last| last.x);
        let from = x(asked_at.unwrap_or(at).min(at)).max(earliest);
        match points.last_mut().filter(|last| x(at) - last.x < GRAIN) {
            Some(last) => (last.at, last.total) = (at, total),
            None => points.push(Point { from, x: x(at), at, total, step }),
        }
    }
    points
}

/// A round number that is at least `count`, and whose half is round too.
fn ceiling(count: u64) -> f64 {
    let unit = 10f64.powi(count.max(10).ilog10() as i32);
    let tops = [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0].map(|factor| (factor * unit).round());
    tops.into_iter().find(|top| *top >= count as f64).unwrap_or(10.0 * unit)
}

fn short(count: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units.into_iter().find(|(size, _)| count >= *size).unwrap_or((1.0, ""));
    format!("{}{unit}", count / size)
}
