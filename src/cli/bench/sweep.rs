//! Turns `--sweep` into the sets of settings to race with.

use std::iter::once;

use clap::{Args, ValueEnum};

use crate::cli::parse_pair;
use crate::cli::tuning::Setting;

#[derive(Args)]
pub struct Sweep {
    /// Repeats the race with each of these values of a setting
    #[arg(long = "sweep", value_name = "KEY=V1,V2", value_parser = parse_values)]
    axes: Vec<Axis>,
    /// How several sweeps are combined
    #[arg(long, value_enum, default_value_t = Vary::Together, requires = "axes")]
    vary: Vary,
}

#[derive(Clone, Copy, ValueEnum)]
enum Vary {
    /// Every combination of the values
    Together,
    /// No change at first, and then one value at a time
    Apart,
}

/// One key, with each of its values.
#[derive(Clone)]
struct Axis(Vec<Setting>);

fn parse_values(text: &str) -> Result<Axis, &'static str> {
    let (key, values) = parse_pair(text)?;
    if values.split(',').any(str::is_empty) {
        return Err("a value is empty");
    }
    Ok(Axis(values.split(',').map(|value| (key.clone(), value.into())).collect()))
}

/// The settings that one race changes.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Variant(pub Vec<Setting>);

impl Variant {
    fn with(&self, setting: &Setting) -> Self {
        Self(self.0.iter().chain([setting]).cloned().collect())
    }

    /// `text`, followed by the settings, if there are any.
    pub fn after(&self, text: &str) -> String {
        let short = |(key, value): &Setting| {
            format!(" {}={value}", key.strip_prefix("hybrid_scan.").unwrap_or(key))
        };
        once(text.to_owned()).chain(self.0.iter().map(short)).collect()
    }
}

impl Sweep {
    /// With nothing to sweep there is one variant, which changes nothing.
    pub fn variants(&self) -> Vec<Variant> {
        let mut variants = vec![Variant::default()];
        for Axis(settings) in &self.axes {
            let from = |base: &Variant| -> Vec<_> {
                settings.iter().map(|setting| base.with(setting)).collect()
            };
            match self.vary {
                Vary::Together => variants = variants.iter().flat_map(from).collect(),
                Vary::Apart => variants.extend(from(&Variant::default())),
            }
        }
        variants
    }
}
