//! Writing families of series through prometheus-client.

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text, text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

pub(crate) type Labels<'a> = Vec<(&'static str, &'a str)>;

pub(crate) enum Value {
    Gauge(u64),
    Real(f64),
    Counter(u64),
    Time(Duration),
    Histogram { sum: f64, buckets: Vec<(f64, u64)> },
}

impl Value {
    fn kind(&self) -> MetricType {
        match self {
            Self::Gauge(_) | Self::Real(_) => MetricType::Gauge,
            Self::Counter(_) | Self::Time(_) => MetricType::Counter,
            Self::Histogram { .. } => MetricType::Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        match self {
            // prometheus-client refuses a gauge above `i64::MAX`, and the guest controls some of
            // these values.
            Self::Gauge(value) => encoder.encode_gauge(&i64::try_from(*value).unwrap_or(i64::MAX)),
            Self::Real(value) => encoder.encode_gauge(value),
            Self::Time(time) => {
                encoder.encode_counter::<NoLabelSet, _, f64>(&time.as_secs_f64(), None)
            }
            Self::Counter(value) => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
            Self::Histogram { sum, buckets } => {
                let count = buckets.iter().map(|(_, count)| count).sum();
                encoder.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
            }
        }
    }
}

/// Writes one family, or nothing if it has no series.
pub(crate) fn family<'a>(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (Labels<'a>, Value)>,
) -> fmt::Result {
    let mut series = series.peekable();
    let Some((_, first)) = series.peek() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, first.kind())?;
    series.try_for_each(|(labels, value)| value.encode(family.encode_family(&labels)?))
}

/// A family's name, its help text, and a function that reads its value from a `T` if that is known.
pub(crate) type Family<T> = (&'static str, &'static str, fn(&T) -> Option<Value>);

/// Writes families that have one series for each guest, with the guest's name as the `vm` label.
pub(crate) fn per_guest<'a, T: 'a>(
    encoder: &mut DescriptorEncoder<'_>,
    families: &[Family<T>],
    guests: impl Iterator<Item = (&'a str, &'a T)> + Clone,
) -> fmt::Result {
    for (name, help, read) in families {
        let series =
            guests.clone().filter_map(|(vm, guest)| Some((vec![("vm", vm)], read(guest)?)));
        family(encoder, name, help, series)?;
    }
    Ok(())
}

/// A text format for metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// OpenMetrics, which Prometheus asks for.
    OpenMetrics,
    /// Prometheus's older format, which is the only one that `promtool check metrics` reads.
    Classic,
}

impl Format {
    /// The format for a request with this `Accept` header.
    pub fn accepted_by(accept: &str) -> Self {
        if accept.contains("application/openmetrics-text") {
            Self::OpenMetrics
        } else {
            Self::Classic
        }
    }

    /// The value of the `Content-Type` header.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Classic => "text/plain; version=0.0.4; charset=utf-8",
        }
    }

    pub(crate) fn encode(self, collector: impl Collector) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(collector));
        let mut output = String::new();
        let encoded = match self {
            Self::OpenMetrics => text::encode(&mut output, &registry),
            Self::Classic => prometheus_text::encode(&mut output, &registry),
        };
        encoded.expect("every value is in range, and a string takes any text");
        output
    }
}
