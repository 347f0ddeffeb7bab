//! Rate against length, as SVG. No text from a file is drawn: titles and legends are the page's.

use std::collections::BTreeMap;

use plotters::prelude::*;
use serde::Serialize;

use crate::{
    error::{Result, error},
    workload::{Outline, Packing, Workload},
};

/// Told apart with any kind of colour vision.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(60, 60, 60),
];
const OF_TRAFFIC: &str = "GB/s";
const SIZE: (u32, u32) = (520, 300);

pub struct Point {
    pub workload: Workload,
    pub family: &'static str,
    /// In the workload's [`unit`].
    pub rate: f64,
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    svg: String,
    legend: Vec<Key>,
}

#[derive(Serialize)]
struct Key {
    colour: String,
    label: String,
}

/// A label, and its points as (keys, rate).
type Series = (String, Vec<(u32, f64)>);

#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// Lines on a linear scale of rates.
    Curves,
    /// Points on a logarithmic one, as unlike shapes are far apart.
    Scatter,
}

/// Every shape in one chart, then the shapes that differ only in length as curves.
pub fn all(points: &[Point]) -> Result<Vec<Chart>> {
    let (mut families, mut curves) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for Point { workload, family, rate } in points.iter().filter(|point| point.rate.is_normal()) {
        families.entry((unit(workload), family.to_string())).or_default().push((workload.len_k, *rate));
        for label in curve_labels(workload) {
            let order = (workload.backward, workload.dtype, workload.head_dim);
            curves
                .entry(((order, unit(workload), title(workload)), label))
                .or_default()
                .push((workload.len_k, *rate));
        }
    }
    let mut groups = BTreeMap::<_, Vec<Series>>::new();
    for ((group, label), mut points) in curves.into_iter().filter(|(_, points)| points.len() > 1) {
        points.sort_by_key(|&(keys, _)| keys);
        groups.entry(group).or_default().push((label, points));
    }
    let mut overviews = BTreeMap::<_, Vec<Series>>::new();
    families
        .into_iter()
        .for_each(|((unit, family), points)| overviews.entry(unit).or_default().push((family, points)));
    let overview = overviews.iter().rev().flat_map(|(&unit, series)| {
        let shapes = if unit == OF_TRAFFIC { "Decoding" } else { "Every shape but decoding" };
        let title = format!("{shapes}, by its winner's family");
        series.chunks(COLOURS.len()).map(move |series| chart(&title, unit, series, Style::Scatter))
    });
    let curves = groups.iter().flat_map(|((_, unit, title), series)| {
        series.chunks(COLOURS.len()).map(|series| chart(title, unit, series, Style::Curves))
    });
    overview.chain(curves).collect()
}

fn unit(workload: &Workload) -> &'static str {
    if workload.is_decoding() { OF_TRAFFIC } else { "TFLOP/s" }
}

fn title(workload: &Workload) -> String {
    let Outline { dtype, kv_dtype, head_dim, head_dim_v, .. } = **workload;
    let forward = if workload.is_decoding() { "Decoding" } else { "Forward" };
    let direction = if workload.backward { "Backward" } else { forward };
    let kv = if kv_dtype == dtype { String::new() } else { format!(" on {kv_dtype}") };
    let v = if head_dim_v == head_dim { String::new() } else { format!("/{head_dim_v}") };
    format!("{direction}, {dtype}{kv}, head dim {head_dim}{v}")
}

/// The curves that a workload may lie on: each label names all that stays fixed within a chart.
fn curve_labels(workload: &Workload) -> Vec<String> {
    let Outline { batch, heads, heads_kv, len_q, len_k, .. } = **workload;
    let mut traits =
        vec![if heads == heads_kv { format!("{heads} heads") } else { format!("{heads}/{heads_kv} heads") }];
    traits.extend(workload.traits().chain(workload.deterministic.then(|| "deterministic".to_owned())));
    traits.extend(workload.page.map(|keys| format!("pages of {keys}")));
    if let Some(Packing { pattern, tokens: [tokens, _] }) = workload.packing {
        return vec![format!("{tokens} tokens packed, {pattern}, {}", traits.join(", "))];
    }
    let mut fixed = vec![format!("batch {batch}, len_q {len_q}")];
    if len_q == len_k {
        fixed.extend([format!("batch {batch}"), format!("{} tokens", u64::from(batch) * u64::from(len_q))]);
    }
    fixed.into_iter().map(|fixed| format!("{fixed}, {}", traits.join(", "))).collect()
}

fn chart(title: &str, unit: &str, series: &[Series], style: Style) -> Result<Chart> {
    let mut svg = String::new();
    draw(&mut svg, unit, series, style).map_err(|cause| error!(File, "cannot draw a chart: {cause}"))?;
    let key = |((label, _), RGBColor(red, green, blue)): (&Series, RGBColor)| Key {
        colour: format!("#{red:02x}{green:02x}{blue:02x}"),
        label: label.clone(),
    };
    Ok(Chart { title: title.to_owned(), svg, legend: series.iter().zip(COLOURS).map(key).collect() })
}

fn draw(
    svg: &mut String,
    unit: &str,
    series: &[Series],
    style: Style,
) -> Result<(), Box<dyn std::error::Error>> {
    let height = |rate: f64| if style == Style::Scatter { rate.log10() } else { rate };
    let place = |&(keys, rate): &(u32, f64)| (f64::from(keys).log2(), height(rate));
    let places = || series.iter().flat_map(|(_, points)| points).map(place);
    let ends = |(low, high): (f64, f64), value: f64| (low.min(value), high.max(value));
    let (left, right) = places().map(|(x, _)| x).fold((f64::MAX, f64::MIN), ends);
    let (low, high) = places().map(|(_, y)| y).fold((f64::MAX, f64::MIN), ends);
    let (left, right) = (left.floor(), right.ceil());
    let (low, high) = match style {
        Style::Scatter => (low.floor(), high.floor() + 1.0),
        Style::Curves => (0.0, 1.1 * high),
    };
    // So few labels that they fall on whole exponents.
    let labels = |span: f64| (span as usize + 1).min(10);

    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(left - 0.3..right + 0.3, low..high)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 15))
        .x_desc("keys")
        .y_desc(unit)
        .x_labels(labels(right - left))
        .y_labels(if style == Style::Scatter { labels(high - low) } else { 8 })
        .x_label_formatter(&|&x| {
            if x < 10.0 { format!("{}", x.exp2()) } else { format!("{}k", (x - 10.0).exp2()) }
        })
        .y_label_formatter(&|&y| {
            format!("{}", if style == Style::Scatter { 10_f64.powf(y) } else { y } as f32)
        })
        .draw()?;
    for ((_, points), colour) in series.iter().zip(COLOURS) {
        if style == Style::Curves {
            chart.draw_series(LineSeries::new(points.iter().map(place), colour.stroke_width(2)))?;
        }
        chart
            .draw_series(points.iter().map(|point| Circle::new(place(point), 4, colour.mix(0.8).filled())))?;
    }
    Ok(area.present()?)
}
