//! Log-log plots as inline SVG.

use super::escape;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 360.0;
/// The edges of the plotting area, which leaves room for the axes' labels.
const LEFT: f64 = 66.0;
const RIGHT: f64 = WIDTH - 22.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 44.0;
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#b8ab1f"];

/// A position, and what hovering over it says.
pub(super) struct Point {
    pub x: f64,
    pub y: f64,
    pub title: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    Dots,
    JoinedDots,
    /// A dashed grey line.
    Limit,
}

pub(super) struct Series {
    pub name: String,
    pub style: Style,
    pub points: Vec<Point>,
}

/// Round values, laid along a range of pixels on a logarithmic scale.
struct Axis {
    /// In rising order, and at least two.
    ticks: Vec<f64>,
    start: f64,
    end: f64,
}

impl Axis {
    /// The shortest axis that starts at or before all `values` and ends after them.
    fn around(values: impl Iterator<Item = f64> + Clone, start: f64, end: f64) -> Self {
        let (low, high) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN, f64::max));
        let multiples: &[f64] = if high / low < 1000.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let decades = low.log10().floor() as i32 - 1..=high.log10().ceil() as i32 + 1;
        let round: Vec<_> =
            decades.flat_map(|decade| multiples.iter().map(move |multiple| multiple * 10_f64.powi(decade))).collect();
        let inside = round.partition_point(|&tick| tick <= low) - 1..=round.partition_point(|&tick| tick <= high);
        Self { ticks: round[inside].to_vec(), start, end }
    }

    fn place(&self, value: f64) -> f64 {
        let (first, last) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        self.start + (value / first).log(last / first) * (self.end - self.start)
    }

    /// Each tick's place and label. Narrowing to f32 hides the error in a negative power of ten.
    fn ticks(&self) -> impl Iterator<Item = (f64, f32)> {
        self.ticks.iter().map(|&tick| (self.place(tick), tick as f32))
    }
}

/// The plot and its legend. Points that a logarithm cannot place are left out.
pub(super) fn plot(x_label: &str, y_label: &str, mut series: Vec<Series>) -> String {
    for series in &mut series {
        series.points.retain(|point| point.x.log10().is_finite() && point.y.log10().is_finite());
    }
    let points = series.iter().flat_map(|series| &series.points);
    if points.clone().next().is_none() {
        return "<p>No workload of this run belongs here.</p>".into();
    }
    let x_axis = Axis::around(points.clone().map(|point| point.x), LEFT, RIGHT);
    let y_axis = Axis::around(points.map(|point| point.y), BOTTOM, TOP);

    let mut svg = grid(&x_axis, &y_axis, &escape(x_label), &escape(y_label));
    let mut legend = String::new();
    for (series, &colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let (colour, dashes, key) =
            if series.style == Style::Limit { ("#888", "5 4", "╌") } else { (colour, "none", "●") };
        let places = series.points.iter().map(|point| (x_axis.place(point.x), y_axis.place(point.y), &point.title));
        if series.style != Style::Dots {
            let path: String = places.clone().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
            svg += &format!(r#"<polyline points="{path}" stroke="{colour}" stroke-dasharray="{dashes}"/>"#);
        }
        for (x, y, title) in places.filter(|_| series.style != Style::Limit) {
            svg += &format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4.5" fill="{colour}" opacity=".85">"#);
            svg += &format!("<title>{}</title></circle>", escape(title));
        }
        legend += &format!(r#"<span><b style="color:{colour}">{key}</b> {}</span>"#, escape(&series.name));
    }
    format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{svg}</svg><p class="legend">{legend}</p>"#)
}

fn grid(x_axis: &Axis, y_axis: &Axis, x_label: &str, y_label: &str) -> String {
    let mut svg = format!("<desc>{y_label} against {x_label}</desc>");
    for (x, label) in x_axis.ticks() {
        svg += &format!(r#"<path class="grid" d="M{x:.1} {TOP}V{BOTTOM}"/>"#);
        svg += &format!(r#"<text x="{x:.1}" y="{BOTTOM}" dy="17" text-anchor="middle">{label}</text>"#);
    }
    for (y, label) in y_axis.ticks() {
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text x="{LEFT}" y="{y:.1}" dx="-6" dy="4" text-anchor="end">{label}</text>"#);
    }
    let (centre, middle) = ((LEFT + RIGHT) / 2.0, (TOP + BOTTOM) / 2.0);
    svg += &format!(r#"<text x="{centre}" y="{HEIGHT}" dy="-6" text-anchor="middle">{x_label}</text>"#);
    svg + &format!(r#"<text transform="translate(12 {middle}) rotate(-90)" text-anchor="middle">{y_label}</text>"#)
}
