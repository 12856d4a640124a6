//! A report as one page that needs no script and no network.

mod plot;

use self::plot::{Point, Series, Style, plot};
use crate::text::{KERNEL_COLUMNS, RESULT_COLUMNS, figure};
use crate::{Kind, Measurement, Report};

/// The whole page.
pub fn page(report: &Report) -> String {
    let facts: String =
        report.facts().iter().map(|(name, value)| format!("<dt>{name}</dt><dd>{}</dd>", escape(value))).collect();
    let notes: String = report.notes.iter().map(|note| format!(r#"<p class="note">{}</p>"#, escape(note))).collect();
    let results = table(&RESULT_COLUMNS, report.results.iter().map(|result| (result.cells(), 0.0)));
    let skipped: String = report.skipped.iter().map(|skipped| paragraph(&skipped.to_string())).collect();
    let breakdowns: String = report.results.iter().filter_map(breakdown).collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{model} on {device}</title>
<style>{style}</style>
<h1>warpline {version} benchmark</h1>
<dl>{facts}</dl>
{notes}
<h2>Workloads</h2>
<p>Each result is the median of its runs; the spread is their range. GB/s is what a step must read over its time.</p>
{results}{skipped}
<div class="plots">
<section><h2>Tokens/s against batch</h2>{scaling}</section>
<section><h2>Roofline</h2>{roofline}<p>Each dot is a kernel; hover for its name.</p></section>
</div>
<h2>Where a step's time goes</h2>
{breakdowns}
</html>
"#,
        model = escape(&report.model),
        device = escape(&report.device),
        version = report.version,
        style = include_str!("style.css"),
        scaling = scaling(report),
        roofline = roofline(report),
    )
}

/// Decode speed by batch, a line for each length of prompt, under the speed that the step's bytes allow.
fn scaling(report: &Report) -> String {
    let mut decodes: Vec<_> = report.results.iter().filter(|result| result.workload.kind == Kind::Decode).collect();
    decodes.sort_by_key(|result| (result.workload.prompt_tokens, result.workload.batch));
    let point = |result: &Measurement, y: f64| Point {
        x: result.workload.batch as f64,
        y,
        title: format!("{}: {} tokens/s", result.workload.name, figure(y)),
    };
    let (mut lines, mut limits) = (Vec::new(), Vec::new());
    for group in decodes.chunk_by(|a, b| a.workload.prompt_tokens == b.workload.prompt_tokens) {
        let name = format!("{}-token prompts", group[0].workload.prompt_tokens);
        let at_ceiling = |result: &&Measurement| {
            Some(point(result, result.value / result.bandwidth.as_ref()?.bandwidth_utilization))
        };
        let points: Vec<_> = group.iter().filter_map(at_ceiling).collect();
        if points.len() > 1 {
            limits.push(Series { name: format!("{name} at the read ceiling"), style: Style::Limit, points });
        }
        let points = group.iter().map(|result| point(result, result.value)).collect();
        lines.push(Series { name, style: Style::JoinedDots, points });
    }
    lines.append(&mut limits);
    plot("batch", "tokens/s", lines)
}

/// Each kernel's arithmetic rate against its arithmetic per byte, under the slope that the read ceiling sets.
fn roofline(report: &Report) -> String {
    let mut series = Vec::new();
    for (result, profile) in report.results.iter().filter_map(|result| Some((result, result.profile.as_ref()?))) {
        let kernels = profile.kernels.iter().filter(|kernel| kernel.gb_s > 0.0 && kernel.tflop_s > 0.0);
        let points = kernels.map(|kernel| Point {
            x: kernel.time.flops as f64 / kernel.time.bytes as f64,
            y: kernel.tflop_s,
            title: format!("{}: {} GB/s, {} TFLOP/s", kernel.time.name, figure(kernel.gb_s), figure(kernel.tflop_s)),
        });
        series.push(Series { name: result.workload.name.clone(), style: Style::Dots, points: points.collect() });
    }

    let points = || series.iter().flat_map(|series| &series.points);
    let fastest_tflop_s = points().map(|point| point.y).fold(0.0, f64::max);
    let ceiling_tb_s = report.ceiling_gb_s / 1e3;
    let ridge = fastest_tflop_s / ceiling_tb_s;
    let left = points().map(|point| point.x).fold(ridge, f64::min) / 1.5;
    let right = points().map(|point| point.x).fold(ridge, f64::max);
    let roof = [left, ridge, right].map(|x| Point { x, y: x.min(ridge) * ceiling_tb_s, title: String::new() });
    let name = format!("the read ceiling, up to this run's fastest kernel ({} TFLOP/s)", figure(fastest_tflop_s));
    series.push(Series { name, style: Style::Limit, points: roof.into() });
    plot("FLOP per byte", "TFLOP/s", series)
}

fn breakdown(result: &Measurement) -> Option<String> {
    let profile = result.profile.as_ref()?;
    let summaries: String =
        [profile.summary()].iter().chain(&result.all_reduce_summary()).map(|text| paragraph(text)).collect();
    let kernels = table(&KERNEL_COLUMNS, profile.kernels.iter().map(|kernel| (kernel.cells(), kernel.share_of_step)));
    Some(format!("<h3>{}</h3>{summaries}{kernels}\n", escape(&result.workload.name)))
}

/// Each row comes with the share of its first cell that a bar fills.
fn table<const N: usize>(columns: &[&str; N], rows: impl Iterator<Item = ([String; N], f64)>) -> String {
    let mut html: String = columns.iter().map(|column| format!("<th>{column}</th>")).collect();
    for (cells, share) in rows {
        html += &format!("</tr>\n<tr style=\"--share:{:.1}%\">", share * 100.0);
        html.extend(cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))));
    }
    format!(r#"<div class="table"><table><tr>{html}</tr></table></div>"#)
}

fn paragraph(text: &str) -> String {
    format!("<p>{}</p>", escape(text))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use warpline_engine::KernelTime;

    use super::*;
    use crate::{KernelShare, Profile, Skipped, Workload};

    #[test]
    fn text_stays_text() {
        let markup = || "<script>&".to_owned();
        let time = KernelTime { name: markup(), launches: 1, microseconds: 10.0, bytes: 1000, flops: 1000 };
        let kernels = vec![KernelShare::new(time, 10.0, 100.0)];
        let result = Measurement {
            workload: Workload { name: markup(), .."decode_b1".parse().unwrap() },
            value: 10.0,
            unit: "tokens/s",
            runs: vec![10.0],
            bandwidth: None,
            all_reduces: None,
            all_reduce_us: None,
            profile: Some(Profile { sequences: 1, new_tokens: 1, context_tokens: 1, microseconds: 10.0, kernels }),
        };
        let html = page(&Report {
            device: markup(),
            model: markup(),
            quant: markup(),
            ceiling_gb_s: 100.0,
            notes: vec![markup()],
            results: vec![result],
            skipped: vec![Skipped { name: markup(), reason: markup() }],
            ..Report::default()
        });
        assert!(html.contains("<title>&lt;script&gt;&amp;: 0.100 GB/s") && !html.contains("<script"), "{html}");
        assert_eq!(html.matches("<svg").count(), 2);
    }

    #[test]
    fn an_empty_report_has_no_plots() {
        let html = page(&Report::default());
        assert!(!html.contains("<svg") && !html.contains("NaN"), "{html}");
    }
}
