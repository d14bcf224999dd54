//! The figures of each round, and their medians.

use std::collections::BTreeMap;

use rdma_cep_tests::lab::Host;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[derive(Default)]
pub(crate) struct Figures(pub(crate) BTreeMap<String, Vec<f64>>);

impl Figures {
    pub(crate) fn add(&mut self, name: impl Into<String>, value: f64) {
        self.0.entry(name.into()).or_default().push(value);
    }

    /// Runs a load of `examples/loads`, and adds its figures under `names`.
    pub(crate) fn load(&mut self, host: &Host, command: &str, names: &[&str]) {
        let output = host.run(command);
        for (name, figure) in names.iter().zip(output.split_whitespace()) {
            self.add(*name, figure.parse().expect(&output));
        }
    }

    pub(crate) fn median(&self, name: &str) -> f64 {
        median(self.0[name].clone())
    }

    /// The median of the rounds' own ratios, which a slow spell of the machine hardly moves.
    pub(crate) fn ratio(&self, ours: &str, theirs: &str) -> f64 {
        median(self.0[ours].iter().zip(&self.0[theirs]).map(|(a, b)| a / b).collect())
    }

    /// The best median of the figures whose names begin with `prefix`, and the rest of its name.
    pub(crate) fn best(&self, prefix: &str) -> (f64, &str) {
        let medians = (self.0.iter()).filter_map(|(name, values)| {
            Some((median(values.clone()), name.strip_prefix(prefix)?))
        });
        medians.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_else(|| panic!("no figure {prefix}"))
    }
}

/// The number before the last `cycles/s` that a C program printed.
pub(crate) fn printed_rate(output: &str) -> f64 {
    output
        .rsplit_once(" cycles/s")
        .and_then(|(start, _)| start.rsplit(' ').next()?.parse().ok())
        .expect(output)
}

/// The rate in a report of `cepctl bench --json`.
pub(crate) fn bench_rate(report: &str) -> f64 {
    let json: serde_json::Value = serde_json::from_str(report).expect(report);
    json["cycles_per_second"].as_f64().expect(report)
}

/// Whole connections a second, by `cmtime`'s report of a run with 200.
pub(crate) fn cmtime_rate(report: &str) -> f64 {
    let total_ms =
        |line: &str| line.split_once(':')?.1.split_whitespace().next()?.parse::<f64>().ok();
    200.0 * 1000.0 / report.lines().filter_map(total_ms).sum::<f64>()
}
